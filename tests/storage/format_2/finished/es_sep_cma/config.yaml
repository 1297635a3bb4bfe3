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
  name: es
  normalize_observations: true
  population: 4
  episodes: 1
  shared_seeds: true
  scoring_share: null
  sigma2: 0.01
  mirrored: true
  scale_noise: true
  shaping: rank
  strategy: sep_cma
network:
  hidden:
  - 3
  activation: tanh
  critic_width: null
  critic_activation: null
  tied_layers: 0
  init: orthogonal
  input_gain: null
  squash: false
  initial_std: 1.0
  convolutions: null
  encoding: null
  memory: null
  sequence: null
  target: null
  kwargs: {}
optimizer:
  name: adam
  lr: 0.05
  schedule: linear
  beta1: 0.0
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
