# One layer from observation to action. It suits ES, which needs fewer generations for few weights.
defaults:
  - mlp
  - _self_

hidden: []
