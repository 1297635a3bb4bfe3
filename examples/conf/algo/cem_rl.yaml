# @package _global_
defaults:
  - sac # SAC's values, its network and its optimizer.
  - _self_

algo:
  name: cem_rl:cem_rl
  population: 4
  elites: 2
  sigma2: 1e-3
  mirrored: false
  episodes: 1
  shared_seeds: true
