# @package _global_
# Evolution strategies. Its values are in preset/es/.
defaults:
  - /preset/es: ${preset}
  - optional /preset/es/env: ${preset}_${env}
  - _self_

algo:
  name: es
