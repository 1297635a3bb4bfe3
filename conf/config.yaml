# The root config of one run. docs/reference/settings.md describes every setting, and `--cfg job` prints the
# values of a command. Later entries override earlier ones, and the command line overrides all.
#
# A setting that no file lists is off (null, false or empty), as hybrid_search/settings/ declares.
# A file's `_when_` section holds values that apply only to certain choices of the groups.
# An `optional` entry, here or in another file, also loads a file from the user's conf/ directory.
defaults:
  - launch
  - _self_
  - preset: tuned # env=cartpole and env=bipedal_walker select `paper` instead.
  - env: cartpole
  # Unless you select them, hybrid_search/config/default_rule.py may change these two and `algo`.
  - budget_size: large
  - episode_length: long
  - optional preset/env: ${preset}_${env}
  - algo: default/${preset} # Also selects network, optimizer and es_optimizer.
  - tracker: none

seed: 0
seeds: null # Sweeps only: seeds per trial. null is 5 in a sweep file, and 1 with -m.
device: cpu
compile: true
init_from_best: true
adapt_inherited_stats: true

cloning: # It applies only with init_from=module:function.
  max_env_steps: 16384
  tolerance: 0.02
  dagger: true
  updates_per_round: 400
  lr: 5e-3
  action_std: 0.2
  entropy_coef: 0.1
  warm_up_critic: true
  es_step_scale: 0.4

stop:
  max_env_steps: 1e6
  allow_overshoot: false

eval:
  every_steps: auto
  max_interval_steps: 20e3
  episodes: auto
  final_episodes: auto

checkpoint:
  every_seconds: 30
