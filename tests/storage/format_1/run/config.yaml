preset: tuned
seed: 0
device: cpu
workers: 1
compile: false
env:
  id: toy_envs:Sticky-v0
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  backend: auto
  reuse_instances: false
algo:
  name: es_ppo
  normalize_observations: true
  horizon: 10
  num_envs: 2
  batch_size: 128
  epochs: 1
  clip: 0.2
  gamma: 0.99
  gae_lambda: 0.95
  entropy_coef: 0.0
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_rewards: true
  population: 2
  sigma2: 0.01
  mirrored: true
  episodes: 1
  shared_seeds: true
  ppo_iterations: 1
  shaping: rank
network:
  hidden:
  - 3
  activation: tanh
  tied_layers: 0
  init: orthogonal
  squash: false
  initial_std: 1.0
optimizer:
  name: adam
  lr: 0.001
  schedule: linear
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
es_optimizer:
  name: adam
  lr: 0.03
  schedule: linear
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
stop:
  max_iterations: 2
  max_env_steps: 1000000
  max_seconds: null
  target_return: null
  patience: null
eval:
  every_steps: 20000
  episodes: 5
  final_episodes: 3
checkpoint:
  every_seconds: 30.0
tracker:
  name: none
