# @package _global_
algo:
  horizon: 256
  num_envs: 32
  batch_size: 512
  epochs: 8
