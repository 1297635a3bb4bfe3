# The paper's choices of l for ES-PPO on CartPole, times σ² and PPO's learning rate.
defaults:
  - config
  - override algo: es_ppo
  - override env: cartpole
  - _self_

stop:
  max_env_steps: 500e3 # The same budget for every trial.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.epochs: 1, 3
      algo.sigma2: 0.1, 0.01
      optimizer.lr: 1e-4, 1e-3
