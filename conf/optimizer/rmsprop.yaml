name: rmsprop
lr: 1e-3
alpha: 0.99
eps: 1e-8
