"""Worker processes on this machine, each of which holds an `EnvRunner`."""

import logging
import pickle
from collections.abc import Sequence
from functools import partial

from hybrid_search._utils.processes import Worker, close_workers, wait_for_ready
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.step_counter import CountingWorker, StepCounter
from hybrid_search.errors import InfrastructureError, WorkerError
from hybrid_search.rollouts.runners.factory import create_runner

logger = logging.getLogger(__name__)


class WorkerPool:
    """Starts worker processes when they are first needed.

    Attributes:
        max_size: The maximum number of workers. With 1, the caller's process does all the work.
        workers: The workers that have started and verified their env.
    """

    def __init__(
        self,
        descriptor: EnvDescriptor,
        parallel_env_count: int,
        max_size: int,
        step_counter: StepCounter,
        env_updates: Sequence[str] = (),
    ) -> None:
        """Create an empty pool.

        A worker receives the entries that `env_updates` has when it starts. `descriptor`,
        `parallel_env_count` and `step_counter` are the arguments of `EnvRunner`.
        """
        self._env_updates = env_updates
        self._step_counter = step_counter
        self._descriptor = descriptor
        self._parallel_env_count = parallel_env_count
        self.max_size = max_size
        self.workers: list[Worker] = []
        self._starting_workers: list[Worker] = []

    def acquire_workers(self, job_count: int, *, wait: bool = True) -> list[Worker]:
        """Return one worker for each job, up to `max_size`, and start any that are missing.

        If the env cannot run in a worker, this method logs a warning and sets `max_size` to 1.

        Args:
            job_count: The number of jobs that could run concurrently.
            wait: Whether to wait for workers that are starting. Otherwise they are omitted.

        Returns:
            The workers. The list is empty if one process suffices.

        Raises:
            InfrastructureError: If the env fails in new workers after it ran in earlier ones.
        """
        worker_count = min(job_count, self.max_size)
        if worker_count <= 1:
            return []
        if worker_count > len(self.workers):
            failure_reason = self._start_workers(worker_count, wait=wait)
            if failure_reason:
                self._disable_workers(failure_reason)
        return self.workers[:worker_count]

    def _start_workers(self, worker_count: int, *, wait: bool) -> str | None:
        """Grow the pool to `worker_count`. Return why the env cannot run in a worker, or None."""
        starting_workers = self._starting_workers
        runner_factory = partial(create_runner, self._descriptor, self._parallel_env_count)
        try:
            while len(self.workers) + len(starting_workers) < worker_count:
                worker: Worker = CountingWorker(runner_factory, self._step_counter)
                starting_workers.append(worker)
                worker.send_request("ping")
            if not wait:
                ready_workers = wait_for_ready(starting_workers, timeout=0)
                if len(ready_workers) < len(starting_workers):
                    return None
            # The check steps the env, so it starts only when its replies will be received.
            for worker in starting_workers:
                worker.receive_reply()
                worker.send_request("is_env_consistent")
            consistency_flags = [worker.receive_reply() for worker in starting_workers]
            if not all(consistency_flags):
                return "it behaves differently in a worker, which imports its modules again"
            for worker in starting_workers:
                worker.call_method("replace_env_updates", 0, self._env_updates)
        except (pickle.PicklingError, TypeError) as error:
            return f"it cannot be sent to workers ({error})"
        except WorkerError as error:
            return f"a worker cannot create it ({str(error).splitlines()[-1]})"
        self.workers = self.workers + starting_workers
        self._starting_workers = []
        return None

    def _disable_workers(self, failure_reason: str) -> None:
        """Fall back to the caller's process, unless existing workers may hold episodes."""
        env_id = self._descriptor.id
        if self.workers:
            raise InfrastructureError(f"{env_id} has changed during the run: {failure_reason}")
        logger.warning(f"One core steps {env_id}, because {failure_reason}.")
        self.max_size = 1
        self.close()

    def close(self) -> None:
        """Close all workers. The pool remains usable."""
        all_workers = self.workers + self._starting_workers
        self.workers = []
        self._starting_workers = []
        close_workers(all_workers)
