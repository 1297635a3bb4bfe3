"""Benchmarks against other libraries. They are not part of the installed package."""
