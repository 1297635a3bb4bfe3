"""Confidence intervals and significance tests for results from few seeds."""
