"""Rollout executors, which distribute episodes and rollouts over local processes or a cluster."""
