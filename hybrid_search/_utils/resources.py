"""The CPUs and the memory that are available to this process."""

import os

import psutil

from hybrid_search._utils.cgroups import read_cpu_quota, read_memory_limit
from hybrid_search.errors import ConfigError

_BYTES_PER_GIB = 2**30


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow, at least 1."""
    cpu_count = os.process_cpu_count() or 1
    return max(1, int(min(cpu_count, read_cpu_quota() or cpu_count)))


def get_memory_limit() -> int:
    """Return the machine's total memory in bytes, or the cgroup's limit if that is lower."""
    total_bytes = psutil.virtual_memory().total
    return min(total_bytes, read_memory_limit() or total_bytes)


def check_memory(required_bytes: int, cause: str, limit_bytes: int | None = None) -> None:
    """Check that an allocation can fit in memory.

    Args:
        required_bytes: The estimated size of the allocation.
        cause: What needs the memory, with the settings that determine its size.
        limit_bytes: The capacity. It defaults to the machine's total memory, or to the cgroup's
            limit if that is lower.

    Raises:
        ConfigError: If `required_bytes` exceeds the capacity.
    """
    if not limit_bytes:
        limit_bytes = get_memory_limit()
    if required_bytes > limit_bytes:
        raise ConfigError(
            f"{cause} needs about {required_bytes / _BYTES_PER_GIB:,.1f} GiB of memory, and there "
            f"is {limit_bytes / _BYTES_PER_GIB:,.1f} GiB. Lower those settings."
        )
