# @package _global_
defaults:
  - /network: mlp
  - /optimizer: adam
  - _self_
  - optional network: ${network}

algo:
  horizon: 128
  num_envs: 8
  batch_size: 128
  epochs: 10
  clip: 0.2
  gamma: 0.99
  gae_lambda: 0.95
  entropy_coef: 0.0
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_observations: true
  normalize_rewards: true
optimizer:
  lr: 1e-3
  schedule: linear

_when_:
  network=cnn:
    algo:
      batch_size: 256
      epochs: 3
      entropy_coef: 0.025
    optimizer:
      lr: 1.5e-3
  network=gru:
    algo:
      batch_size: 256
      gamma: 0.97
      gae_lambda: 0.8
      entropy_coef: 0.01
      value_coef: 2.0
