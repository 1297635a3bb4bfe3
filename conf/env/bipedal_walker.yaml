# @package _global_
defaults:
  - gym@env
  - _self_
  - override /preset: paper

env:
  id: BipedalWalker-v3
stop:
  max_env_steps: 2e6 # The paper gives no budget.

_when_:
  env=bipedal_walker preset=paper:
    stop:
      target_return: 300
      target_streak: 10
  env=bipedal_walker preset=classic,tuned:
    env:
      backend: envpool
    eval:
      max_interval_steps: 200e3
      episodes: 8
  env=bipedal_walker preset=tuned:
    stop:
      max_env_steps: 3e6
