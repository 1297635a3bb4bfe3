# @package _global_
defaults:
  - /network: paper_es
  - /optimizer: sgd
  - _self_

algo:
  population: 5
  sigma2: 0.1
  mirrored: false
  episodes: 1
  shared_seeds: false
  shaping: none # With σ² = 0.1, z-scores rarely solve CartPole.
  normalize_observations: false
optimizer:
  lr: 1e-3
