"""Hooks into the training loop, and the built-in callbacks that use them."""
