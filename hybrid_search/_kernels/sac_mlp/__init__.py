"""The compiled SAC update of an MLP actor, its two critics and the temperature.

`workspace.Workspace` is the entry point, and `spec` describes its inputs. Layer sizes, the kind of
critic and the optimizer are data, so one compilation serves every run.
"""
