# @package _global_
defaults:
  - /es_optimizer: sgd
  - _self_

algo:
  population: 5
  sigma2: 0.1
  mirrored: false
  episodes: 1
  shared_seeds: false
  shaping: none
  epochs: 1
  ppo_iterations: 3
es_optimizer:
  lr: 1e-3
