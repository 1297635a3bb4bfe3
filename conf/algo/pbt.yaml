# @package _global_
# Population-based training of PPO learners.
# Its values are PPO's, overridden by those in preset/pbt/.
defaults:
  - ppo
  - /preset/pbt: ${preset}
  - _self_
  - override /preset: tuned # The paper has no settings for this algorithm.

algo:
  name: pbt
