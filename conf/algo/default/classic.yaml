# @package _global_
defaults:
  - /algo/ppo
