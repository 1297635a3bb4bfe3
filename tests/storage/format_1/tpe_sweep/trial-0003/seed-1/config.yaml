preset: tuned
seed: 1
device: cpu
workers: 1
compile: false
env:
  id: Pendulum-v1
  kwargs:
    g: 2.5
  wrappers: []
  max_episode_steps: 5
  backend: auto
  reuse_instances: false
algo:
  name: es
  normalize_observations: true
  population: 32
  sigma2: 0.01
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: rank
network:
  hidden: []
  activation: tanh
  tied_layers: 0
  init: orthogonal
  squash: false
  initial_std: 1.0
optimizer:
  name: adam
  lr: 0.04743178681046319
  schedule: linear
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
stop:
  max_iterations: null
  max_env_steps: 60
  max_seconds: null
  target_return: null
  patience: null
eval:
  every_steps: 5000
  episodes: 5
  final_episodes: 1
checkpoint:
  every_seconds: 30.0
tracker:
  name: none
