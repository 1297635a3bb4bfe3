"""The algorithms, one per module, and the operators that they are built from.

Importing this package registers the built-in algorithms. It does not import torch.
"""

from hybrid_search.algorithms import adaptive_ppo, alt_ppo, erl, es, es_ppo, max_ppo, pbt, ppo, sac

__all__ = ["adaptive_ppo", "alt_ppo", "erl", "es", "es_ppo", "max_ppo", "pbt", "ppo", "sac"]
