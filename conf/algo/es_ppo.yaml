# @package _global_
# ES on candidates that PPO has trained.
# Its values are PPO's, overridden by those in preset/es_ppo/.
defaults:
  - ppo
  - /preset/es_ppo: ${preset}
  - optional /preset/es_ppo/env: ${preset}_${env}
  - _self_

algo:
  name: es_ppo
