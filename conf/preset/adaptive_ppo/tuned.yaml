# @package _global_
defaults:
  - /preset/ppo/tuned
  - /es_optimizer: adam
  - _self_

algo:
  ppo_budget_fraction: 0.8
  min_ppo_steps: 2e6 # On smaller budgets, more PPO improves the return more than ES does.
  check_interval_fraction: 0.05
  plateau_threshold: 0.01
  comparison_episodes: 16
  roll_back: true
  archive_size: 64
  novelty_sigma2: 0.04
  population: 16
  sigma2: 6.25e-4
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: robust
es_optimizer:
  lr: 0.004
  schedule: linear
