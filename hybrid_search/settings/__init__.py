"""The schema of all settings: their types, limits, descriptions and off-values.

Nothing in this package imports torch, so an invalid setting is reported without delay.
"""
