# @package _global_
# A long time limit, or none. Presets refer to this choice under `_when_`.
