"""What the compiled backends of PPO and SAC share: the kernels' inputs, and their threading."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hybrid_search._kernels.constants import ACTIVATIONS, LINEAR
from hybrid_search._kernels.dense import LayerSpec
from hybrid_search._kernels.optimizer_rules import MAX_HYPERPARAM_COUNT
from hybrid_search.networks.layout import Layer
from hybrid_search.runtime.thread_pool import ThreadPool

RETIMING_INTERVAL = 24
"""Every this many calls, the slower threading mode runs once to be timed again."""

_SMOOTHING_RATE = 0.2
"""The weight of one call in the time of a mode that keeps running, so that an outlier is minor."""


def create_layer_specs(
    layers: Sequence[Layer], get_activation: Callable[[Layer], str]
) -> tuple[LayerSpec, ...]:
    """Describe consecutive layers. The last is linear, and `get_activation` names the others'."""
    return tuple(
        LayerSpec(
            offset=layer.offset,
            input_size=layer.input_size,
            output_size=layer.output_size,
            activation=LINEAR if layer == layers[-1] else ACTIVATIONS.index(get_activation(layer)),
        )
        for layer in layers
    )


def pad_hyperparams(hyperparams: np.ndarray) -> np.ndarray:
    """Pad `[steps, count]` arguments of an update rule with zeros, as the kernels require."""
    step_count, hyperparam_count = hyperparams.shape
    padded_hyperparams = np.zeros((step_count, MAX_HYPERPARAM_COUNT), np.float32)
    padded_hyperparams[:, :hyperparam_count] = hyperparams
    return padded_hyperparams


def run_two_parts(
    thread_pool: ThreadPool, run_part: Callable[[int], None], abort_barrier: Callable[[int], None]
) -> None:
    """Run part 0 of a kernel on the calling thread, and part 1 on another.

    Args:
        thread_pool: Provides the second thread.
        run_part: Runs the part with the given index, which waits for the other at a spin barrier.
        abort_barrier: Stops the other part from waiting for the one with the given index.
    """

    def run_guarded_part(part: int) -> None:
        try:
            run_part(part)
        except BaseException:
            abort_barrier(part)
            raise

    try:
        thread_pool.run_with_caller(run_guarded_part, 2)
    finally:
        # A signal can interrupt the caller before it starts, and part 1 would wait forever.
        abort_barrier(0)


class ThreadingSelector:
    """Chooses between one thread and two for a kernel that gives the same results with either.

    Two threads spin at a barrier, which is faster only while each has a core to itself. The mode
    that was faster when it last ran is therefore chosen.

    Args:
        can_split: Whether the kernel may use two threads at all.
    """

    def __init__(self, *, can_split: bool) -> None:
        self._can_split = can_split
        self._call_count = 0
        self._seconds_by_mode = {False: 0.0, True: 0.0}

    @contextmanager
    def select_mode(self, work_count: int = 1) -> Iterator[bool]:
        """Yield whether to use two threads, and time the `work_count` units of work in the body."""
        self._call_count += 1
        is_split_faster = self._seconds_by_mode[True] <= self._seconds_by_mode[False]
        is_retiming = self._call_count % RETIMING_INTERVAL == 0
        is_split = self._can_split and is_split_faster != is_retiming
        start_time = time.perf_counter()
        yield is_split
        seconds = (time.perf_counter() - start_time) / work_count
        previous_seconds = self._seconds_by_mode[is_split]
        if previous_seconds and not is_retiming:
            seconds = previous_seconds + _SMOOTHING_RATE * (seconds - previous_seconds)
        self._seconds_by_mode[is_split] = seconds
