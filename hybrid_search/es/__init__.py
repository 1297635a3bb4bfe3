"""Gradient-free search over parameter vectors: evolution strategies and novelty search.

Parameters are tensors of shape `[members, P]`. A candidate's fitness is its undiscounted return on
deterministic episodes.
"""
