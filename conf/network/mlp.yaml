# A general-purpose MLP. Its input and output sizes come from the env.
hidden: [64, 64]
activation: tanh
tied_layers: 0
init: orthogonal
squash: false
initial_std: 1.0
clipping: soft
