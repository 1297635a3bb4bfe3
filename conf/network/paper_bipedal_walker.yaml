# The paper's actor and critic for BipedalWalker.
defaults:
  - paper_es
  - _self_

hidden: [100, 100]
