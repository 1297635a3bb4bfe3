# The paper's actor and critic for the selected env. They share no layer on other envs.
defaults:
  - paper_bipedal_walker
  - _self_
  - optional paper_for@_here_: ${env}

_when_:
  env=cartpole:
    tied_layers: 1
