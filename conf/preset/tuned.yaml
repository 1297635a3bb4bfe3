# @package _global_
# One set of values for every env. Each algorithm's values are in preset/<algo>/tuned.yaml.
preset: tuned
