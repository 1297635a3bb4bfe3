# @package _global_
defaults:
  - /network: paper
  - /optimizer: adam
  - _self_

algo:
  horizon: 256
  num_envs: 1
  batch_size: 32
  epochs: 3
  clip: 0.2
  gamma: 0.99
  gae_lambda: 1.0
  entropy_coef: 0.0
  value_coef: 1.0
  normalize_observations: false
  normalize_rewards: false
optimizer:
  lr: 1e-4
