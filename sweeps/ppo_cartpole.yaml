# The paper's grid for PPO on CartPole.
defaults:
  - config
  - override algo: ppo
  - override env: cartpole
  - _self_

stop:
  max_env_steps: 500e3 # The same budget for every trial.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.lr: 1e-4, 2.5e-4, 1e-3
      algo.entropy_coef: 0, 1e-4
      algo.clip: 0.01, 0.02, 0.2
