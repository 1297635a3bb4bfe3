# @package _global_
# The paper's settings. Each algorithm's values are in preset/<algo>/paper.yaml.
preset: paper
stop:
  allow_overshoot: true # The paper counts whole iterations.
eval:
  episodes: 1
  final_episodes: 100
