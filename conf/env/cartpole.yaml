# @package _global_
defaults:
  - gym@env
  - _self_
  - override /preset: paper

env:
  id: CartPole-v0
stop:
  max_env_steps: 100e3
eval:
  max_interval_steps: 5e3

_when_:
  env=cartpole preset=paper:
    stop:
      max_iterations: 3000
      max_env_steps: null
      target_return: 200
      target_streak: 10
    eval:
      every_steps: null
