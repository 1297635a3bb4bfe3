# Tunes any env: -cn tune env.id=my_module:MyEnv-v0 algo=ppo hydra.sweeper.timeout=600
defaults:
  - config
  - override hydra/sweeper/sampler: noisy_gp
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    tune: true
    objective: final_return
    sampler:
      seed: 0
    params:
      # The first one is the baseline. `sac` precedes them where a run without `algo` would get it.
      algo: adaptive_ppo, ppo, es_ppo, max_ppo, alt_ppo, pbt, es
