# The paper's choices of j, times σ² and PPO's learning rate.
defaults:
  - config
  - override algo: alt_ppo
  - override env: bipedal_walker
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.es_every: 5, 20
      algo.sigma2: 0.1, 0.01
      optimizer.lr: 1e-4, 1e-3
