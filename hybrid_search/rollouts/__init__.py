"""Running policies in environments: stochastic rollouts, and whole deterministic episodes.

A `RolloutExecutor` (in `executors`) splits the work into shards and assigns them to processes. In
each process, an `EnvRunner` (in `runners`) steps the envs and calls the policy. No module imports
torch unless a run requires it, which keeps worker processes small.
"""
