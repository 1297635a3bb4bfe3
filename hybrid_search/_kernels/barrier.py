"""A spin barrier for two threads inside a kernel.

Waking a sleeping thread would take longer than a whole minibatch. Each thread has an int64 counter
of the barriers that it has reached, which only it increments and which its peer polls.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from hybrid_search._kernels.constants import INT64_BYTES
from hybrid_search._kernels.jit import device_function, intrinsic

ABORTED = 2**62
"""A counter value that releases the peer from every later barrier."""

_MAX_SPIN_COUNT = 200_000
"""The polls after which a waiting thread starts to yield its core."""

_COUNTER_SPACING_BYTES = 128
"""Two cache lines, which prevents false sharing even if adjacent lines are prefetched."""

_sched_yield = types.ExternalFunction("sched_yield", types.intc())


def create_barrier_counters() -> np.ndarray:
    """Return the counters of two threads, as a strided int64 array of zeros."""
    return np.zeros((2, _COUNTER_SPACING_BYTES // INT64_BYTES), np.int64)[:, 0]


@intrinsic
def _atomic_store(typing_context: Any, address: Any, value: Any) -> Any:
    """Store an int64 with release ordering."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        builder.store_atomic(arguments[1], pointer, "release", INT64_BYTES)

    return types.void(types.intp, types.int64), generate_code


@intrinsic
def _atomic_load(typing_context: Any, address: Any) -> Any:
    """Load an int64 with acquire ordering."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.load_atomic(pointer, "acquire", INT64_BYTES)

    return types.int64(types.intp), generate_code


@device_function
def barrier_wait(counter: int, peer_counter: int) -> None:
    """Wait until the peer has reached as many barriers as this thread.

    Args:
        counter: The address of this thread's counter.
        peer_counter: The address of the peer's counter. A thread without a peer passes `counter`
            again, and never waits.
    """
    arrival_count = _atomic_load(counter) + 1
    _atomic_store(counter, arrival_count)
    spin_count = 0
    while _atomic_load(peer_counter) < arrival_count:
        spin_count += 1
        if spin_count > _MAX_SPIN_COUNT:
            _sched_yield()
