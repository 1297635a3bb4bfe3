"""The compiled PPO update of an MLP: forward pass, loss gradient, backward pass and optimizer.

`workspace.Workspace` is the entry point, and `spec` describes its inputs. Layer sizes, the action
distribution and the optimizer are data, so one compilation serves every run.
"""
