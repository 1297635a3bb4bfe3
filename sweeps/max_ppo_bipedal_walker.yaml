# The population that the paper found too slow, times σ² and PPO's learning rate.
defaults:
  - config
  - override algo: max_ppo
  - override env: bipedal_walker
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.population: 5, 20
      algo.sigma2: 0.01, 0.001
      optimizer.lr: 1e-4, 1e-3
