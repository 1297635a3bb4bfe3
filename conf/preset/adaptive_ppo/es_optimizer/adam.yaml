# @package _global_
es_optimizer:
  beta1: 0.0 # A budget allows only a few dozen ES updates, too few for momentum to help.
