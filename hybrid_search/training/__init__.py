"""The training loop, and the life cycle of a run around it: start, checkpoint, resume, finish."""
