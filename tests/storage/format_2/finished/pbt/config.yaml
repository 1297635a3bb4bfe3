# The settings of this folder's run, written by hybrid-search.
preset: tuned
seed: 3
device: cpu
workers: 1
cluster: null
compile: true
init_from: null
env:
  id: Pendulum-v1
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
  name: pbt
  normalize_observations: true
  horizon: 6
  num_envs: 2
  batch_size: 8
  epochs: 1
  replay: 2
  least_noise: 0.8
  clip: 0.2
  max_clip_fraction: 0.15
  gamma: 0.995
  gamma_warmup: 0.25
  gae_lambda: 0.87
  lambda_warmup_steps: 150000
  ending_relief: null
  advantage_memory: null
  entropy_coef: 0.0
  bound_coef: 0.1
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_rewards: true
  population: 3
  episodes: 1
  shared_seeds: true
  scoring_share: 0.3
  exploit_every: 2
  spread: 2.0
network:
  hidden:
  - 3
  activation: tanh
  critic_width: null
  critic_activation: relu
  tied_layers: 0
  init: orthogonal
  input_gain: 0.25
  squash: false
  initial_std: 0.5
  convolutions: null
  encoding: null
  memory: null
  sequence: null
  target: null
  kwargs: {}
optimizer:
  name: adam
  lr: 0.0015
  schedule: linear
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
stop:
  max_iterations: 8
  max_env_steps: 100000
  max_seconds: null
  target_return: null
  patience: null
eval:
  every_steps: auto
  longest_gap: 5000
  episodes: 1
  final_episodes: 2
checkpoint:
  every_seconds: 0.0
tracker:
  name: none
