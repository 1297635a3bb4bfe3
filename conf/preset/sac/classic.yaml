# @package _global_
# Stable-Baselines3's defaults, as a matched baseline.
defaults:
  - /network: mlp
  - /optimizer: adam
  - _self_

algo:
  horizon: 1
  num_envs: 1
  buffer_size: 2e6 # A rollout of one step stores two observations, so this holds 1e6 steps.
  learning_starts: 100
  updates_per_step: 1
  actor_update_interval: 1
  batch_size: 256
  gamma: 0.99
  n_step: 1
  tau: 0.005
  critic_hidden: [256, 256]
  critic_layer_norm: false
  initial_temperature: 1.0
  target_entropy_per_action: -1.0
  normalize_observations: false
  normalize_rewards: false
network:
  squash: true
  init: torch
optimizer:
  lr: 3e-4

_when_:
  network=mlp:
    network:
      hidden: [256, 256]
      activation: relu
