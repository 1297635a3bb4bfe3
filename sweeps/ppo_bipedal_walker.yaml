# What the paper changed for PPO on BipedalWalker, against its CartPole values.
defaults:
  - config
  - override algo: ppo
  - override env: bipedal_walker
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.horizon: 256, 2048
      algo.batch_size: 32, 64
      algo.entropy_coef: 0, 1e-4
