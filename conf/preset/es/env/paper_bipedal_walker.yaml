# @package _global_
algo:
  population: 20
  sigma2: 0.01
  shaping: zscore # Raw returns near -100 would make updates larger than the weights.
optimizer:
  lr: 0.01
