# @package _global_
algo:
  population: 4
  episodes: 2
  shared_seeds: true
  max_fitness_step_fraction: 0.1
  exploit_every: 4
  init_perturbation_factor: 2.0
  entropy_coef_scale: 0.01
