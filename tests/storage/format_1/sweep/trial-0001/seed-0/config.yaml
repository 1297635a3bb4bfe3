preset: paper
seed: 0
device: cpu
workers: 1
compile: true
env:
  id: CartPole-v0
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  backend: auto
  reuse_instances: false
algo:
  name: es
  normalize_observations: false
  population: 5
  sigma2: 0.2
  mirrored: false
  episodes: 1
  shared_seeds: false
  shaping: none
network:
  hidden:
  - 3
  activation: relu
  tied_layers: 0
  init: torch
  squash: true
  initial_std: 0.69
optimizer:
  name: sgd
  lr: 0.001
  schedule: null
  momentum: 0.0
stop:
  max_iterations: 2
  max_env_steps: null
  max_seconds: null
  target_return: 200.0
  patience: 10
eval:
  every_steps: null
  episodes: 1
  final_episodes: 1
checkpoint:
  every_seconds: 30.0
tracker:
  name: none
