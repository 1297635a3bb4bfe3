# The paper's choices of j for ALT-PPO on CartPole, times σ² and PPO's learning rate.
defaults:
  - config
  - override algo: alt_ppo
  - override env: cartpole
  - _self_

stop:
  max_env_steps: 500e3 # The same budget for every trial.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.es_every: 5, 20
      algo.sigma2: 0.1, 0.01
      optimizer.lr: 1e-4, 1e-3
