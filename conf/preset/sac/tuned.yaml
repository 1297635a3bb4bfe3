# @package _global_
defaults:
  - /network: mlp
  - /optimizer: adam
  - _self_

algo:
  horizon: 64
  num_envs: 1
  buffer_size: 1e6
  learning_starts: 4000
  updates_per_step: 0.5
  actor_update_interval: 2
  batch_size: 256
  gamma: 0.99
  n_step: 3
  tau: 0.01
  critic_hidden: [256, 256]
  critic_layer_norm: true
  atom_count: 51
  initial_temperature: 0.01
  target_entropy_per_action: -0.5
  normalize_observations: true
  normalize_rewards: true
network:
  squash: true
optimizer:
  lr: 1e-3
  schedule: linear

_when_:
  network=mlp:
    network:
      hidden: [128, 128]
      activation: relu
  network=cnn:
    algo:
      buffer_size: 100e3
  # Few steps call for smaller networks, an earlier start and larger updates.
  network=mlp budget_size=small:
    algo:
      learning_starts: 1000
      batch_size: 128
      critic_hidden: [128, 128]
    network:
      hidden: [64, 64]
    optimizer:
      lr: 3e-3
  network=mlp budget_size=small episode_length=short:
    algo:
      learning_starts: 500
      updates_per_step: 1
      critic_hidden: [64, 64]
      gamma: 0.97
