# TPE with more start-up trials. With noisy scores, a model of only a few trials is of no use.
defaults:
  - tpe
  - _self_

n_startup_trials: 20
