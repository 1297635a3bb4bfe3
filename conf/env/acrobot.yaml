# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: Acrobot-v1
eval:
  max_interval_steps: 50e3
