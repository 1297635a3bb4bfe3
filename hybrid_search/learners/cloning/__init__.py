"""Imitation of a teacher function by DAgger (Ross et al., 2011).

`collector.py` labels observations, `trainer.py` fits the network, and `dagger.py` alternates them.
"""
