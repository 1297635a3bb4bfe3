# TPE over log-scaled ranges. A trial is pruned if its first seeds score below the median.
defaults:
  - config
  - override algo: es
  - override env: cartpole
  - override hydra/sweeper/sampler: tpe
  - _self_

stop:
  max_env_steps: 500e3

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 40
    sampler:
      seed: 0
    pruner:
      _target_: optuna.pruners.MedianPruner
      n_startup_trials: 5
    params:
      algo.sigma2: tag(log, interval(1e-4, 1.0))
      optimizer.lr: tag(log, interval(1e-5, 1e-1))
      algo.population: tag(log, int(interval(4, 64)))
