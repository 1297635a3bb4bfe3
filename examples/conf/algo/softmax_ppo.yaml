# @package _global_
defaults:
  - ppo # PPO's values, its network and its optimizer.
  - _self_

algo:
  name: softmax_ppo:softmax_ppo # The module to import, and the registered name.
  temperature: 1.0
  # The values of PerturbSettings.
  population: 2
  sigma2: 1e-4
  mirrored: true
  episodes: 1
  shared_seeds: true
  # This replaces one of PPO's values.
  num_envs: 4
