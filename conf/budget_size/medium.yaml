# @package _global_
# A medium step budget. Presets refer to this choice under `_when_`.
