preset: tuned
seed: 0
device: cpu
workers: 1
compile: false
env:
  id: hybrid_search.tasks:DeepSea-v0
  kwargs:
    size: 3
  wrappers: []
  max_episode_steps: null
  backend: auto
  reuse_instances: true
algo:
  name: adaptive_ppo
  normalize_observations: true
  horizon: 6
  num_envs: 2
  batch_size: 128
  epochs: 1
  clip: 0.2
  gamma: 0.999
  gae_lambda: 0.95
  entropy_coef: 0.01
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_rewards: true
  population: 2
  sigma2: 0.000625
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: rank
  archive: 2
  scout_sigma2: 0.04
  ppo_share: 0.8
  first_gamma: 0.95
  gamma_half_life: 120000
  check_share: 0.2
  stall_spread: 1000000000.0
  duel_episodes: 16
  roll_back: true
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
  lr: 0.004
  schedule: linear
  beta1: 0.0
  beta2: 0.999
  eps: 1.0e-08
stop:
  max_iterations: 20
  max_env_steps: 200000
  max_seconds: null
  target_return: null
  patience: null
eval:
  every_steps: 10000
  episodes: 5
  final_episodes: 3
checkpoint:
  every_seconds: 30.0
tracker:
  name: none
