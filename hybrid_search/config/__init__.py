"""Composition of YAML files and overrides with Hydra, and validation of the result."""
