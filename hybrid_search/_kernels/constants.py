"""Constants that kernels share with Python code. Importing this module does not import Numba."""

FLOAT32_BYTES = 4
FLOAT64_BYTES = 8
INT64_BYTES = 8

# The values of a rollout's `done_flags`.
RUNNING = 0
TERMINATED = 1
TRUNCATED = 2

ACTIVATIONS = ("relu", "tanh", "elu", "silu")
"""The names of the activation functions. A kernel identifies one by its index here."""
RELU = ACTIVATIONS.index("relu")
TANH = ACTIVATIONS.index("tanh")
ELU = ACTIVATIONS.index("elu")
SILU = ACTIVATIONS.index("silu")
LINEAR = -1
"""The activation code of a layer that has no activation function."""

# The bounds on the output of a `log_std` layer, as in Stable-Baselines3.
MIN_LOG_STD = -20.0
MAX_LOG_STD = 2.0

CONV_CHANNEL_BLOCK = 8
"""The number of output channels in one vector of the convolution kernel.

The kernel requires at least this many output channels in every convolution.
"""
