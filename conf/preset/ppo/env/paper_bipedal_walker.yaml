# @package _global_
algo:
  horizon: 2048
  batch_size: 64
  entropy_coef: 1e-4
