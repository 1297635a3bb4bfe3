name: sgd
lr: 1e-3
momentum: 0
