# The paper's grid for ES on CartPole.
defaults:
  - config
  - override algo: es
  - override env: cartpole
  - _self_

stop:
  max_env_steps: 500e3 # The same budget for every trial.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.population: 5, 10, 20
      algo.sigma2: 0.1, 0.001, 0.0001
      optimizer.lr: 1e-4, 1e-3, 2.5e-3
