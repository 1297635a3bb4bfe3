"""The search space of a sweep: its dimensions, and how it is composed and extended."""
