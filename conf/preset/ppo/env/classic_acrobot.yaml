# @package _global_
algo:
  num_envs: 16
  batch_size: 256
  entropy_coef: 0.01
optimizer:
  lr: 2e-3
