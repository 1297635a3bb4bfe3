"""Soft actor-critic (Haarnoja et al., 2018).

Start with `learner.py`, which collects steps and schedules updates. `torch_backend.py` defines one
update, and `numba_backend.py` computes the same one faster for an MLP on a CPU.
"""
