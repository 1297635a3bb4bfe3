# @package _global_
# PPO, with novelty search on a plateau, followed by ES.
# Its values are PPO's, overridden by those in preset/adaptive_ppo/.
defaults:
  - /preset/adaptive_ppo: ${preset}
  - optional /preset/adaptive_ppo/es_optimizer: ${es_optimizer}
  - _self_
  - override /preset: tuned # The paper has no settings for this algorithm.

algo:
  name: adaptive_ppo
