# @package _global_
# PPO, with an ES iteration every algo.es_every iterations.
# Its values are PPO's, overridden by those in preset/alt_ppo/.
defaults:
  - ppo
  - /preset/alt_ppo: ${preset}
  - optional /preset/alt_ppo/env: ${preset}_${env}
  - _self_

algo:
  name: alt_ppo
