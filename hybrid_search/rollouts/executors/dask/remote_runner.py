"""The object that runs tasks in a subprocess of a Dask worker."""

import importlib
import os
import pickle
import sys
from typing import NamedTuple

import gymnasium as gym

from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.errors import ClusterError
from hybrid_search.rollouts.executors.dask.tasks import RunnerCache
from hybrid_search.rollouts.runners.factory import create_runner


class RunnerSpec(NamedTuple):
    """The arguments from which a worker creates an env runner.

    Attributes:
        descriptor: The env.
        parallel_env_count: The number of instances that run whole episodes in lockstep.
        module_class: The class of the user's network, or None. Pickling it adds its module to the
            code bundle.
    """

    descriptor: EnvDescriptor
    parallel_env_count: int
    module_class: type | None


class RemoteRunner:
    """Holds an env runner for each code bundle of one run, and runs pickled tasks on them."""

    def __init__(self, code_directory: str) -> None:
        """Make the user's modules in `code_directory` importable, also in child processes."""
        sys.path.insert(0, code_directory)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        self._caches: dict[str, RunnerCache] = {}

    def load_runner(self, bundle_id: str, pickled_spec: bytes) -> None:
        """Create the runner of a bundle whose archive has been extracted.

        Args:
            bundle_id: The key by which tasks refer to the runner.
            pickled_spec: The bundle's `pickled_spec`.

        Raises:
            ClusterError: If the env does not reproduce the trace of the training process.
        """
        importlib.invalidate_caches()
        gym_specs, runner_spec = pickle.loads(pickled_spec)
        gym.registry.update(gym_specs)
        step_counter = StepCounter()
        runner = create_runner(
            runner_spec.descriptor, runner_spec.parallel_env_count, step_counter=step_counter
        )
        if not runner.is_env_consistent():
            raise ClusterError(
                f"{runner_spec.descriptor.id} behaves differently on a worker of the cluster, "
                "which imports its modules again and may have other data or another CPU model."
            )
        self._caches[bundle_id] = RunnerCache(runner, step_counter)

    def run_task(self, bundle_id: str, pickled_shared_data: bytes, pickled_task: bytes) -> bytes:
        """Run a task on a bundle's runner, and return its pickled result."""
        task = pickle.loads(pickled_task)
        result = task.run(self._caches[bundle_id], pickle.loads(pickled_shared_data))
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        """Close the envs of all runners."""
        for cache in self._caches.values():
            cache.runner.close()
