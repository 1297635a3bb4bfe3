# @package _global_
# PPO and ES as other libraries configure them. Their values are in preset/<algo>/classic.yaml.
preset: classic
