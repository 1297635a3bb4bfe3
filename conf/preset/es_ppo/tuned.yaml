# @package _global_
defaults:
  - /es_optimizer: adam
  - _self_
  - optional network: ${network}

algo:
  population: 2
  sigma2: 1e-4
  mirrored: true
  episodes: 1
  max_fitness_step_fraction: 0.08
  keep_optimizer_state: true
  apply_mean_update: true
  shared_seeds: true
  shaping: rank
  num_envs: 4
  reuse_rollouts: 8
  ppo_iterations: 1
es_optimizer:
  lr: 1e-3
  schedule: linear

_when_:
  network=gru:
    algo:
      reuse_rollouts: 2 # Only the latest rollout of each candidate, because 10 epochs are slow.
