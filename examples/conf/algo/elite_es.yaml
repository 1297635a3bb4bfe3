# @package _global_
defaults:
  - /network: mlp
  - _self_

algo:
  name: elite_es:elite_es # module:registered name
  population: 32
  elites: 8
  sigma2: 0.01
  mirrored: false
  episodes: 1
  shared_seeds: true
  normalize_observations: false
