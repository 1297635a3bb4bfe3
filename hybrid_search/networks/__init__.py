"""Actor-critic networks over flat `[members, P]` parameter tensors, and action distributions.

`layout`, `module_spec` and `kernel_params` do not import torch, so that rollout workers and saved
policies can act without it.
"""
