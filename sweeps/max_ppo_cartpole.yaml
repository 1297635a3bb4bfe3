# The paper's choices of σ² for MAX-PPO on CartPole, times PPO's learning rate.
defaults:
  - config
  - override algo: max_ppo
  - override env: cartpole
  - _self_

stop:
  max_env_steps: 500e3 # The same budget for every trial.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.sigma2: 0.1, 0.01, 0.001
      optimizer.lr: 1e-4, 1e-3
