# @package _global_
defaults:
  - ppo
  - _self_

algo:
  name: kl_ppo:kl_ppo
  kl_coef: 1.0
