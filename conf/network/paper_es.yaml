# The paper's network for ES, on both envs.
hidden: [100]
activation: relu
tied_layers: 0
init: torch
squash: true
initial_std: 0.69
