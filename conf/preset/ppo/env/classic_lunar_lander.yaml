# @package _global_
algo:
  num_envs: 16
  batch_size: 256
  gamma: 0.999
  gae_lambda: 0.98
  entropy_coef: 0.01
