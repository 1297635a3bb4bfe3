# @package _global_
# Proximal policy optimization. Its values are in preset/ppo/.
defaults:
  - /preset/ppo: ${preset}
  - optional /preset/ppo/env: ${preset}_${env}
  - _self_

algo:
  name: ppo
