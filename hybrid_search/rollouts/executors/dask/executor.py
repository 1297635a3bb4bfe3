"""The executor for a Dask cluster."""

import itertools
import logging
import sys
from typing import Any, override

import numpy as np

from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.rollouts.executors.base import RolloutExecutor, get_parallel_env_count
from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
from hybrid_search.rollouts.executors.dask.dispatch import Job
from hybrid_search.rollouts.executors.dask.packaging import create_code_bundle
from hybrid_search.rollouts.executors.dask.remote_runner import RunnerSpec
from hybrid_search.rollouts.executors.dask.sampler import DaskSampler
from hybrid_search.rollouts.executors.dask.tasks import (
    CountedTask,
    EpisodeTask,
    StateLeakTask,
    WarmUpTask,
    create_shared_policy,
)
from hybrid_search.rollouts.noise_seeds import PerturbationSlice, compute_checksum
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.runners.vector import get_episode_batch_size
from hybrid_search.rollouts.sharding import (
    create_episode_shard,
    split_evenly,
    split_guided,
    split_into_batches,
)
from hybrid_search.rollouts.types import (
    EndlessEpisodeError,
    EpisodeOptions,
    EpisodeResults,
    RolloutSampler,
)

logger = logging.getLogger(__name__)

_CORE_PACKAGES = ("gymnasium", "numpy", "numba", "torch")
_PHYSICS_PACKAGES_BY_MODULE = {"Box2D": "box2d", "mujoco": "mujoco", "envpool": "envpool"}


def _get_user_modules(descriptor: EnvDescriptor) -> list[str]:
    """Return the env's modules that are not installed, whose version is a hash of their source."""
    return [name for name, version in descriptor.versions.items() if version.startswith("source")]


def _get_required_packages(descriptor: EnvDescriptor) -> list[str]:
    """Return the distributions whose versions must be the same on every worker."""
    env_packages = descriptor.versions.keys() - _get_user_modules(descriptor)
    physics_packages = [
        package for module, package in _PHYSICS_PACKAGES_BY_MODULE.items() if module in sys.modules
    ]
    return [*_CORE_PACKAGES, *env_packages, *physics_packages]


class DaskExecutor(RolloutExecutor):
    """Splits episodes and rollouts into the jobs of a Dask cluster."""

    is_remote = True

    def __init__(
        self,
        descriptor: EnvDescriptor,
        cluster: ClusterConnection,
        *,
        is_evaluation: bool,
        module_class: type | None,
    ) -> None:
        """Upload the env and the user's modules to the cluster.

        Args:
            descriptor: The env.
            cluster: The connection, which the caller closes.
            is_evaluation: Whether the executor evaluates policies, as opposed to training them.
            module_class: The class of the user's network, whose code the workers need, or None.

        Raises:
            ConfigError: If the env cannot be sent, or a worker has other software versions.
        """
        super().__init__(descriptor)
        parallel_env_count = get_parallel_env_count(
            descriptor, cpu_count=1, is_evaluation=is_evaluation
        )
        runner_spec = RunnerSpec(descriptor, parallel_env_count, module_class)
        code_bundle = create_code_bundle(runner_spec, _get_user_modules(descriptor))
        self._cluster = cluster
        self._bundle = cluster.upload_bundle(code_bundle, _get_required_packages(descriptor))
        self._sampler_ids = itertools.count()
        self._env_generation = 0
        self._can_regenerate_params = True

    def _run_jobs(self, shared_policy: PolicyParams | None, jobs: list[Job]) -> list[Any]:
        """Run a batch of jobs, count their steps, and return their results."""
        counted_jobs = [job._replace(task=CountedTask(job.task, self.env_updates)) for job in jobs]
        replies = self._cluster.run_jobs(self._bundle, shared_policy, counted_jobs)
        self._step_counter.count += sum(step_count for _, step_count in replies)
        results = [result for result, _ in replies]
        for result in results:
            if isinstance(result, EndlessEpisodeError):
                raise result
        return results

    def _broadcast_task(self, task: object, shared_policy: PolicyParams | None) -> list[Any]:
        """Run as many copies of `task` as the cluster has threads."""
        jobs = [Job(task)] * self._cluster.get_thread_count()
        return self._run_jobs(shared_policy, jobs)

    @override
    def warm_up(self, policy: PolicyParams) -> None:
        self._broadcast_task(WarmUpTask(), policy.select_members(slice(1)))

    @override
    def create_sampler(
        self, members: np.ndarray, seeds: np.ndarray, horizon: int, hidden_size: int = 0
    ) -> RolloutSampler:
        return DaskSampler(
            self._cluster,
            self._run_jobs,
            sampler_id=next(self._sampler_ids),
            max_shard_count=1 if self.descriptor.backend == "vector" else len(members),
            members=members,
            seeds=seeds,
            hidden_size=hidden_size,
        )

    def _split_episodes(self, episode_count: int) -> list[slice]:
        thread_count = self._cluster.get_thread_count()
        match self.descriptor.backend:
            case "compiled" | "envpool":  # These are fast only on many episodes at once.
                return split_evenly(episode_count, min(episode_count, thread_count))
            case "vector":
                return split_into_batches(episode_count, get_episode_batch_size(self.descriptor))
            case _:
                return split_guided(episode_count, thread_count)

    @override
    def _dispatch_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        perturbation = policy.perturbation if self._can_regenerate_params else None
        if perturbation:
            shared_policy = policy.with_params(perturbation.mean)
        else:
            shared_policy = create_shared_policy(policy)

        jobs = []
        for episodes in self._split_episodes(len(seeds)):
            shard = create_episode_shard(members, seeds, episodes)
            params: np.ndarray | PerturbationSlice | None = None
            checksum = None
            if perturbation:
                params = perturbation.select_members(shard.selected_members)
                checksum = compute_checksum(policy.params[shard.selected_members])
            elif len(policy.params) > 1:
                params = policy.select_members(shard.selected_members).params
            task = EpisodeTask(
                params=params,
                checksum=checksum,
                members=shard.members,
                seeds=shard.seeds,
                options=options,
                env_generation=self._env_generation,
            )
            jobs.append(Job(task))

        shard_results = self._run_jobs(shared_policy, jobs)
        if all(results is not None for results in shard_results):
            return EpisodeResults.concatenate(shard_results)
        logger.warning(
            "The workers generate different noise from the same seeds, so parameters are sent."
        )
        self._can_regenerate_params = False
        return self._dispatch_episodes(policy, members, seeds, options)

    @override
    def recreate_envs(self, *, sequential: bool) -> None:
        assert not sequential, "sequential episodes require a LocalExecutor"
        self._env_generation += 1
        self.replace_env_updates(0, [])

    @override
    def has_state_leak(self) -> bool:
        return any(self._broadcast_task(StateLeakTask(), shared_policy=None))

    @override
    def close(self) -> None:
        """Do nothing. Closing the `ClusterConnection` closes the envs on the workers."""
