# @package _global_
# Soft actor-critic. Its values are in preset/sac/.
defaults:
  - /preset/sac: ${preset}
  - _self_
  - override /preset: tuned # The paper has no settings for this algorithm.

algo:
  name: sac
