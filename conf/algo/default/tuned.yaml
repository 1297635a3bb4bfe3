# @package _global_
# Adaptive PPO, unless hybrid_search/config/default_rule.py selects algo=sac instead.
# Hydra rejects /algo/adaptive_ppo here, because that file overrides the preset.
defaults:
  - /preset/adaptive_ppo: tuned
  - optional /preset/adaptive_ppo/es_optimizer: ${es_optimizer}
  - _self_

algo:
  name: adaptive_ppo
