"""Experience replay for off-policy learners: the buffer, and the scale of its rewards."""
