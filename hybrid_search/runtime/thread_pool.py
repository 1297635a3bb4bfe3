"""The threads over which a learner spreads its update."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def _initialize_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


class ThreadPool:
    """A pool whose threads run torch single-threaded and flush denormal numbers to zero.

    A pool of size 1 also has a thread, so that the floating-point mode never depends on the size.

    Args:
        size: The number of threads.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._executor = ThreadPoolExecutor(size, initializer=_initialize_thread)

    def map[T](self, function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
        """Apply `function` as the built-in `map` does, in parallel, and wait for all results."""
        return list(self._executor.map(function, *iterables))

    def run_with_caller(self, function: Callable[[int], None], count: int) -> None:
        """Call `function(index)` for `count` indices in parallel, and wait for all of the calls.

        The calling thread takes index 0, which saves waking a thread.
        """
        futures = [self._executor.submit(function, index) for index in range(1, count)]
        function(0)
        for future in futures:
            future.result()

    def close(self) -> None:
        """Cancel pending calls and stop the threads."""
        self._executor.shutdown(cancel_futures=True)
