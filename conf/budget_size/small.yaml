# @package _global_
# A small step budget. Presets refer to this choice under `_when_`.
