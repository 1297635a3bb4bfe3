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
  name: ppo
  normalize_observations: true
  horizon: 6
  num_envs: 2
  batch_size: 8
  epochs: 1
  replay: null
  least_noise: null
  clip: 0.2
  max_clip_fraction: null
  gamma: 0.97
  gamma_warmup: null
  gae_lambda: 0.8
  lambda_warmup_steps: null
  ending_relief: null
  advantage_memory: null
  entropy_coef: 0.01
  bound_coef: null
  value_coef: 2.0
  max_grad_norm: 0.5
  normalize_rewards: true
network:
  hidden:
  - 3
  activation: relu
  critic_width: null
  critic_activation: null
  tied_layers: 0
  init: orthogonal
  input_gain: null
  squash: false
  initial_std: 1.0
  convolutions: auto
  encoding: 4
  memory: 4
  sequence: 3
  target: null
  kwargs: {}
optimizer:
  name: adam
  lr: 0.001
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
