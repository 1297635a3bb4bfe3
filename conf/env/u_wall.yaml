# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: hybrid_search.tasks:UWall-v0
  kwargs:
    depth: 4 # The length of the wall's arms, from 0 (easy) to 12 (hard).
stop:
  max_env_steps: 200e3
eval:
  max_interval_steps: 10e3
