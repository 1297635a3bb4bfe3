# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: LunarLander-v3
eval:
  max_interval_steps: 50e3
