# The settings of this folder's run, written by hybrid-search.
preset: paper
seed: 3
device: cpu
workers: 1
cluster: null
compile: true
init_from: null
env:
  id: CartPole-v0
  kwargs: {}
  train_kwargs: {}
  eval_kwargs: {}
  wrappers: []
  train_wrappers: []
  eval_wrappers: []
  max_episode_steps: 10
  backend: auto
  reuse_instances: true
  isolate: null
  use_masks: true
algo:
  name: es_ppo
  normalize_observations: false
  horizon: 8
  num_envs: 1
  batch_size: 32
  epochs: 1
  replay: null
  least_noise: null
  clip: 0.2
  max_clip_fraction: null
  gamma: 0.99
  gamma_warmup: null
  gae_lambda: 1.0
  lambda_warmup_steps: null
  ending_relief: null
  advantage_memory: null
  entropy_coef: 0.0
  bound_coef: null
  value_coef: 1.0
  max_grad_norm: null
  normalize_rewards: false
  population: 2
  episodes: 1
  shared_seeds: false
  scoring_share: null
  sigma2: 0.1
  mirrored: false
  scale_noise: null
  ppo_iterations: 3
  keep_progress: null
  shaping: none
  strategy: null
network:
  hidden:
  - 3
  activation: relu
  critic_width: null
  critic_activation: null
  tied_layers: 1
  init: torch
  input_gain: null
  squash: true
  initial_std: 0.69
  convolutions: null
  encoding: null
  memory: null
  sequence: null
  target: null
  kwargs: {}
optimizer:
  name: adam
  lr: 0.0001
  schedule: null
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
es_optimizer:
  name: sgd
  lr: 0.001
  schedule: null
  momentum: 0.0
stop:
  max_iterations: 4
  max_env_steps: null
  max_seconds: null
  target_return: 200.0
  patience: 10
eval:
  every_steps: null
  longest_gap: 5000
  episodes: 1
  final_episodes: 2
checkpoint:
  every_seconds: 0.0
tracker:
  name: none
