# @package _global_
# A short time limit. Presets refer to this choice under `_when_`.
