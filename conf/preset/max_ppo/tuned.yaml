# @package _global_
defaults:
  - _self_
  - optional /preset/es_ppo/network: ${network}

algo:
  population: 2
  sigma2: 2.5e-5
  mirrored: true
  episodes: 1
  max_fitness_step_fraction: 0.08
  shared_seeds: true
  num_envs: 4
  reuse_rollouts: 8
  ppo_iterations: 1

_when_:
  network=gru:
    algo:
      reuse_rollouts: 2 # Only the latest rollout of each candidate, because 10 epochs are slow.
