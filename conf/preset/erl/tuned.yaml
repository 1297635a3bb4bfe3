# @package _global_
defaults:
  - /preset/sac/tuned
  - /es_optimizer: adam
  - _self_

algo:
  searches: [es, novelty]
  min_learner_gain: 0.01
  min_learner_steps: 16e3
  max_fitness_step_fraction: 0.85
  trailing_step_fraction: 0.05
  comparison_episodes: 4
  archive_size: 64
  novelty_sigma2: 0.1
  population: 8
  sigma2: 4e-4
  mirrored: true
  episodes: 1
  shared_seeds: true
  shaping: rank
es_optimizer:
  lr: 0.01

_when_:
  es_optimizer=adam:
    es_optimizer:
      beta1: 0.0 # Another search may have replaced the mean since the previous gradient.
