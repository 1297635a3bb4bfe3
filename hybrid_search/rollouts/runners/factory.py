"""Selects the env runner for a backend."""

from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.rollouts.runners.base import EnvRunner
from hybrid_search.rollouts.runners.compiled import CompiledEnvRunner
from hybrid_search.rollouts.runners.python import PythonEnvRunner
from hybrid_search.rollouts.runners.vector import VectorEnvRunner


def create_runner(
    descriptor: EnvDescriptor,
    parallel_env_count: int,
    thread_count: int = 1,
    *,
    step_counter: StepCounter,
) -> EnvRunner:
    """Create the runner for `descriptor.backend`. The arguments are those of `EnvRunner`."""
    match descriptor.backend:
        case "compiled":
            return CompiledEnvRunner(descriptor, parallel_env_count, thread_count, step_counter)
        case "vector":
            return VectorEnvRunner(descriptor, parallel_env_count, thread_count, step_counter)
        case _:
            return PythonEnvRunner(descriptor, parallel_env_count, thread_count, step_counter)
