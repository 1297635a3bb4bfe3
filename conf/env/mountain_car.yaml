# @package _global_
defaults:
  - gym@env
  - _self_

env:
  id: MountainCar-v0
