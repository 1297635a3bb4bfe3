# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: BipedalWalkerHardcore-v3
stop:
  max_env_steps: 100e6

_when_:
  env=bipedal_walker_hardcore preset=classic,tuned:
    env:
      backend: envpool
    eval:
      max_interval_steps: 100e3
      episodes: 8
