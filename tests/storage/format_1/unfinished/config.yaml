preset: tuned
seed: 0
device: cpu
workers: 1
compile: false
env:
  id: LunarLander-v3
  kwargs: {}
  wrappers: []
  max_episode_steps: null
  backend: auto
  reuse_instances: false
algo:
  name: ppo
  normalize_observations: true
  horizon: 8
  num_envs: 2
  batch_size: 256
  epochs: 1
  clip: 0.2
  gamma: 0.999
  gae_lambda: 0.98
  ending_relief: null
  advantage_memory: null
  entropy_coef: 0.01
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_rewards: true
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
stop:
  max_iterations: null
  max_env_steps: 640
  max_seconds: null
  target_return: null
  patience: null
eval:
  every_steps: 50000
  episodes: 1
  final_episodes: 2
checkpoint:
  every_seconds: 0.0
tracker:
  name: none
