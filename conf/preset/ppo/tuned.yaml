# @package _global_
defaults:
  - /network: mlp
  - /optimizer: adam
  - _self_
  - optional tuned_network: ${network}
  - optional network: ${network}

algo:
  horizon: 128
  num_envs: 8
  batch_size: 256
  epochs: 3
  reuse_rollouts: 4
  min_action_std: 0.8
  clip: 0.2
  max_clip_fraction: 0.15
  gamma: 0.995
  gamma_warmup: 0.25
  gae_lambda: 0.87
  lambda_warmup_steps: 150e3
  entropy_coef: 0.0
  bound_coef: 0.1
  value_coef: 0.5
  max_grad_norm: 0.5
  normalize_observations: true
  normalize_rewards: true
optimizer:
  lr: 1.5e-3
  schedule: linear

_when_:
  network=mlp,linear,module:
    network:
      initial_std: 0.5
      input_gain: 0.25
      critic_width: 128
      critic_activation: relu
  # These additions to PPO were tuned for an actor and a critic without a shared trunk.
  network=cnn,gru:
    algo:
      reuse_rollouts: null
      min_action_std: null
      max_clip_fraction: null
      gamma_warmup: null
      lambda_warmup_steps: null
      bound_coef: null
  network=cnn:
    algo:
      gamma: 0.99
      gae_lambda: 0.95
      entropy_coef: 0.025
      batch_size: 128
      value_coef: 0.1 # The critic's gradient would otherwise dominate the shared encoder.
  network=gru:
    algo:
      epochs: 10
      gamma: 0.97
      gae_lambda: 0.8
      entropy_coef: 0.01
      value_coef: 2.0
    optimizer:
      lr: 1e-3
  # Few steps call for more and larger updates, and for a lower discount factor.
  network=mlp budget_size=small:
    algo:
      horizon: 32
      batch_size: 128
      epochs: 10
      gamma: 0.98
      lambda_warmup_steps: 10e3
    optimizer:
      lr: 3e-3
  network=mlp budget_size=small episode_length=short:
    algo:
      gamma: 0.95
  network=mlp budget_size=medium episode_length=short:
    algo:
      horizon: 64
      epochs: 5
      gamma: 0.99
      lambda_warmup_steps: 40e3
    optimizer:
      lr: 2e-3
