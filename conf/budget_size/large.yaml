# @package _global_
# A large step budget, or none. Presets refer to this choice under `_when_`.
