# @package _global_
defaults:
  - /network: mlp
  - /optimizer: adam
  - _self_

algo:
  population: 32
  sigma2: 0.01
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: rank
  normalize_observations: true
optimizer:
  lr: 0.03
  schedule: linear
