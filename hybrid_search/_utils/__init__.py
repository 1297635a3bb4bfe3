"""Internal helpers that do not depend on reinforcement learning."""
