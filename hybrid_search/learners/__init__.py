"""Gradient-based learners, and the optimizers that they share with ES.

This module imports nothing, so that `warmup` can be imported without torch.
"""
