# @package _global_
defaults:
  - /network: mlp
  - /optimizer: adam
  - _self_
  - optional network: ${network}
  - optional optimizer: ${optimizer}

algo:
  population: 8
  sigma2: 0.01
  scale_noise: true
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: rank
  normalize_observations: true
optimizer:
  lr: 0.05
  schedule: linear

_when_:
  network=mlp:
    network:
      hidden: [16] # ES needs fewer generations for fewer weights.
  optimizer=adam:
    optimizer:
      beta1: 0.0 # Updates are large, so the previous gradient is already stale.
