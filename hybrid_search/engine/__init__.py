"""The public import path for writing a custom loss. See `losses`."""
