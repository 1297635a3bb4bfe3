# The paper's actor and critic for CartPole, which share their first layer.
defaults:
  - paper_es
  - _self_

hidden: [100, 100]
tied_layers: 1
