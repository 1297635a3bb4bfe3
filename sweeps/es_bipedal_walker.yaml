# What the paper changed for ES on BipedalWalker, against its CartPole values.
defaults:
  - config
  - override algo: es
  - override env: bipedal_walker
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.population: 5, 20
      algo.sigma2: 0.1, 0.01
      optimizer.lr: 1e-3, 1e-2
