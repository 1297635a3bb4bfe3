# @package _global_
# The best of several candidates that PPO has trained becomes the next policy.
# Its values are PPO's, overridden by those in preset/max_ppo/.
defaults:
  - ppo
  - /preset/max_ppo: ${preset}
  - optional /preset/max_ppo/env: ${preset}_${env}
  - _self_

algo:
  name: max_ppo
