"""A check that a run's buffers fit in memory, made before any of them is allocated."""

import torch

from hybrid_search._utils.resources import check_memory
from hybrid_search.networks.layout import Architecture
from hybrid_search.settings.base import format_value


def describe_network_size(architecture: Architecture) -> str:
    """Return the override of the network's widest part, to name in a memory error."""
    if architecture.module:
        return "the module of network.target"
    widths = {
        f"network.hidden={format_value(architecture.hidden)}": max(architecture.hidden, default=0),
        f"network.critic_width={architecture.critic_width}": architecture.critic_width,
        f"network.gru_hidden_size={architecture.gru_hidden_size}": architecture.gru_hidden_size,
        f"network.encoder_dim={architecture.encoder_dim}": architecture.encoder_dim,
    }
    return max(widths, key=widths.__getitem__)


class MemoryBudget:
    """Adds up the memory that the components of a run are going to allocate.

    Args:
        device: The device that holds the buffers.
    """

    def __init__(self, device: torch.device) -> None:
        self._reserved_bytes = 0
        self._largest_float_count = 0
        self._largest_cause = ""
        self._limit_bytes = None
        if device.type == "cuda":
            self._limit_bytes = torch.cuda.get_device_properties(device).total_memory

    def reserve(self, float_count: int, cause: str) -> None:
        """Add a component's buffers to the total.

        Args:
            float_count: The size of the buffers, in float32 values.
            cause: The settings that determine that size, for the error message.

        Raises:
            ConfigError: If the total exceeds the device's memory. It names the cause of the largest
                reservation, which need not be the latest.
        """
        self._reserved_bytes += torch.float32.itemsize * float_count
        if float_count > self._largest_float_count:
            self._largest_float_count = float_count
            self._largest_cause = cause
        check_memory(self._reserved_bytes, self._largest_cause, self._limit_bytes)
