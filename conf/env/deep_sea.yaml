# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: hybrid_search.tasks:DeepSea-v0
  kwargs:
    size: 14 # A random policy succeeds once in 2^size episodes.
stop:
  max_env_steps: 200e3
eval:
  max_interval_steps: 10e3
