# @package _global_
algo:
  population: 5
  sigma2: 0.001
  mirrored: false
  episodes: 1
  shared_seeds: false
  epochs: 1
  ppo_iterations: 3
