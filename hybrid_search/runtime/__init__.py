"""What the components of one run share: counters, random streams, metrics, envs and threads."""
