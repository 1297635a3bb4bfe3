# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: CartPole-v1
stop:
  max_env_steps: 100e3
eval:
  max_interval_steps: 5e3
