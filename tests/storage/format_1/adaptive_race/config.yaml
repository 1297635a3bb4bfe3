preset: tuned
seed: 0
device: cpu
workers: 1
compile: false
env:
  id: Pendulum-v1
  kwargs: {}
  wrappers: []
  max_episode_steps: 3
  backend: auto
  reuse_instances: false
algo:
  name: adaptive_ppo
  normalize_observations: true
  horizon: 20
  num_envs: 2
  batch_size: 256
  epochs: 1
  clip: 0.2
  gamma: 0.999
  gae_lambda: 0.95
  ending_relief: null
  advantage_memory: null
  entropy_coef: 0.01
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_rewards: true
  population: 2
  sigma2: 0.000625
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: robust
  archive: 2
  scout_sigma2: 0.04
  ppo_share: 0.9
  min_ppo_steps: null
  racer_steps: 600
  first_gamma: 0.95
  gamma_half_life: 120000
  check_share: 0.05
  stall_spread: 0.004
  duel_episodes: 16
  scale_by_layer: true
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
  lr: 0.002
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
  max_iterations: null
  max_env_steps: 2400
  max_seconds: null
  target_return: null
  patience: null
eval:
  every_steps: 5000
  episodes: 1
  final_episodes: 2
checkpoint:
  every_seconds: 0.0
tracker:
  name: none
