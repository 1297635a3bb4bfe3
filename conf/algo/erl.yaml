# @package _global_
# SAC, with a population that explores when SAC stops improving.
# Its values are SAC's, and those in preset/erl/.
defaults:
  - /preset/erl: ${preset}
  - _self_
  - override /preset: tuned # The paper has no settings for this algorithm.

algo:
  name: erl
