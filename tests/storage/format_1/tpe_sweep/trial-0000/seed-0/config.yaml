preset: tuned
seed: 0
device: cpu
workers: 1
compile: false
env:
  id: Pendulum-v1
  kwargs:
    g: 10.0
  wrappers: []
  max_episode_steps: 5
  backend: auto
  reuse_instances: false
algo:
  name: ppo
  normalize_observations: true
  horizon: 128
  num_envs: 8
  batch_size: 128
  epochs: 10
  clip: 0.2
  gamma: 0.95
  gae_lambda: 0.95
  ending_relief: null
  advantage_memory: null
  entropy_coef: 0.0
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_rewards: true
network:
  hidden: []
  activation: tanh
  tied_layers: 0
  init: orthogonal
  squash: false
  initial_std: 1.0
optimizer:
  name: adam
  lr: 0.001000790385438378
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
