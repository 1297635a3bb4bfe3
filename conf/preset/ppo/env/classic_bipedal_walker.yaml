# @package _global_
algo:
  horizon: 256
  num_envs: 16
  batch_size: 512
  epochs: 8
