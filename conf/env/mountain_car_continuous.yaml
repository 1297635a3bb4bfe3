# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: MountainCarContinuous-v0
stop:
  max_env_steps: 300e3
