# @package _global_
defaults:
  - /es_optimizer: adam
  - _self_

algo:
  population: 4
  sigma2: 4e-4
  mirrored: true
  episodes: 1
  max_fitness_step_fraction: 0.05
  shared_seeds: true
  shaping: rank
  es_every: 10
es_optimizer:
  lr: 1e-3
  schedule: linear
