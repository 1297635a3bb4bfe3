"""Counts the calls of an env's `step`, in this process and in worker processes.

Only code that calls `step` itself increments a counter: `EnvInstance`, `VectorEnvAdapter`,
`EnvPoolBatch` and the runner of compiled envs. Every layer above them passes the counter down.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, override

from hybrid_search._utils.processes import Worker


@dataclass(slots=True)
class StepCounter:
    """A number of `step` calls. A call on a vector env counts once for each sub-env."""

    count: int = 0

    def pop_count(self) -> int:
        """Return `count`, and reset it to 0."""
        count = self.count
        self.count = 0
        return count


class _CountedTarget:
    """The object in a `CountingWorker`'s process."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        self._step_counter = StepCounter()
        self._target = factory(step_counter=self._step_counter)

    def call_method(self, method_name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, int]:
        result = getattr(self._target, method_name)(*args, **kwargs)
        return result, self._step_counter.pop_count()

    def close(self) -> None:
        self._target.close()


class CountingWorker(Worker):
    """A worker whose replies add the steps of its process to a counter in this process.

    The steps of a request that raises an exception arrive with the next reply.
    """

    def __init__(self, factory: Callable[..., Any], step_counter: StepCounter) -> None:
        """Start the process.

        Args:
            factory: Creates the worker's object, given the keyword argument `step_counter`.
            step_counter: The counter in this process.
        """
        super().__init__(partial(_CountedTarget, factory))
        self._step_counter = step_counter

    @override
    def send_request(self, method_name: str, /, *args: Any, **kwargs: Any) -> None:
        super().send_request("call_method", method_name, *args, **kwargs)

    @override
    def receive_reply(self) -> Any:
        result, step_count = super().receive_reply()
        self._step_counter.count += step_count
        return result
