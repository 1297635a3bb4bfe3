"""The executor for this machine, which uses worker processes when they are worth their overhead."""

import itertools
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, override

import numpy as np

from hybrid_search._utils.processes import Worker, wait_for_ready
from hybrid_search._utils.resources import check_memory, get_cpu_count
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.rollouts.executors.base import RolloutExecutor, get_parallel_env_count
from hybrid_search.rollouts.executors.worker_pool import WorkerPool
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.runners.base import EnvRunner
from hybrid_search.rollouts.runners.factory import create_runner
from hybrid_search.rollouts.sharding import (
    MAX_SHARD_SIZE,
    create_episode_shard,
    get_guided_shard_size,
    merge_sampler_states,
    split_envs,
    split_sampler_state,
)
from hybrid_search.rollouts.types import (
    EndlessEpisodeError,
    EpisodeOptions,
    EpisodeResults,
    Rollout,
    RolloutSampler,
    SamplerState,
)

_MIN_SERIAL_SECONDS_FOR_WORKERS = 0.5
"""The time spent on episodes in this process after which starting workers is worthwhile."""
_MIN_ROLLOUT_STEPS_FOR_WORKERS = 256
"""The size of a rollout below which the messages to workers cost more than they save."""
_SERIAL_EPISODES_PER_ENV = 4
"""Keeps a shard in this process short, so that the need for workers is detected early."""


class LocalExecutor(RolloutExecutor):
    """Runs an env in this process, or in a pool of worker processes."""

    def __init__(
        self, descriptor: EnvDescriptor, worker_count: int | None, *, is_evaluation: bool = False
    ) -> None:
        """Create the runner of this process. Workers start on demand.

        Args:
            descriptor: The env.
            worker_count: The number of processes or threads. With None, all CPUs are used once
                the work is large enough.
            is_evaluation: Whether the executor evaluates policies. It then uses workers only for a
                deterministic env, and only once the work is large enough.
        """
        super().__init__(descriptor)
        if is_evaluation and descriptor.nondeterminism_reason:
            cpu_count = 1
        else:
            cpu_count = worker_count or get_cpu_count()
        self._parallel_env_count = get_parallel_env_count(
            descriptor, cpu_count, is_evaluation=is_evaluation
        )
        self._has_native_parallelism = descriptor.backend in ("compiled", "vector")
        self._are_workers_requested = worker_count is not None and not is_evaluation
        self._local_runner = create_runner(
            descriptor, self._parallel_env_count, cpu_count, step_counter=self._step_counter
        )
        pool_size = 1 if self._has_native_parallelism or descriptor.is_isolated else cpu_count
        self._pool = WorkerPool(
            descriptor, self._parallel_env_count, pool_size, self._step_counter, self.env_updates
        )
        self._sampler_ids = itertools.count()
        self._serial_seconds = 0.0

    @property
    def _max_episode_workers(self) -> int:
        # Episodes end at different times, and EnvPool's threads rebalance the remaining ones at
        # every step. A rollout's load is even, so there processes are faster, because they
        # synchronize less often.
        return 1 if self.descriptor.backend == "envpool" else self._pool.max_size

    @override
    def replace_env_updates(self, start: int, entries: Sequence[str]) -> None:
        super().replace_env_updates(start, entries)
        self._local_runner.replace_env_updates(start, entries)
        for worker in self._pool.workers:
            worker.call_method("replace_env_updates", start, entries)

    @override
    def warm_up(self, policy: PolicyParams) -> None:
        self._local_runner.warm_up(policy)
        for worker in self._pool.workers:
            worker.send_request("warm_up", policy.select_members(slice(1)))
        for worker in self._pool.workers:
            worker.receive_reply()

    @override
    def create_sampler(
        self, members: np.ndarray, seeds: np.ndarray, horizon: int, hidden_size: int = 0
    ) -> RolloutSampler:
        env_count = len(members)
        if self.descriptor.is_isolated and not self._has_native_parallelism:
            check_memory(
                env_count * self.descriptor.process_bytes,
                f"a process for each of {env_count:,} envs (algo.num_envs for each member)",
            )
        is_large_rollout = env_count * horizon >= _MIN_ROLLOUT_STEPS_FOR_WORKERS
        should_parallelize = self._are_workers_requested or is_large_rollout
        workers = self._pool.acquire_workers(env_count) if should_parallelize else []
        sampler_id = next(self._sampler_ids)
        if workers:
            return MultiprocessSampler(sampler_id, workers, members, seeds, hidden_size)
        return InProcessSampler(sampler_id, self._local_runner, members, seeds, hidden_size)

    @override
    def _dispatch_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        if self._has_native_parallelism:
            return self._local_runner.run_episodes(policy, members, seeds, options)
        try:
            return self._run_episode_shards(policy, members, seeds, options)
        except EndlessEpisodeError:
            self._discard_pending_replies()
            raise

    def _discard_pending_replies(self) -> None:
        for worker in self._pool.workers:
            if worker.is_busy:
                with suppress(EndlessEpisodeError):
                    worker.receive_reply()

    def _run_episode_shards(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        """Assign each shard to the next idle worker, or run it here while there are no workers."""
        episode_count = len(seeds)
        # A shard is identified by the index of its first episode.
        results_by_start: dict[int, EpisodeResults] = {}
        pending_starts: dict[Worker, int] = {}
        start = 0
        while start < episode_count or pending_starts:
            workers = self._acquire_episode_workers(episode_count)
            idle_workers = [worker for worker in workers if worker not in pending_starts]
            if start == episode_count or (workers and not idle_workers):
                for worker in wait_for_ready(pending_starts):
                    results_by_start[pending_starts.pop(worker)] = worker.receive_reply()
                continue

            shard_size = self._get_shard_size(episode_count - start, len(workers))
            episodes = slice(start, start + shard_size)
            if workers:
                worker = idle_workers[0]
                shard = create_episode_shard(members, seeds, episodes)
                worker.send_request(
                    "run_episodes",
                    policy.select_members(shard.selected_members),
                    shard.members,
                    shard.seeds,
                    options,
                )
                pending_starts[worker] = start
            else:
                start_time = time.perf_counter()
                results_by_start[start] = self._local_runner.run_episodes(
                    policy,
                    members[episodes],
                    seeds[episodes],
                    options,
                )
                if episode_count > 1:  # Workers could not have shortened a single episode.
                    self._serial_seconds += time.perf_counter() - start_time
            start = episodes.stop
        return EpisodeResults.concatenate(
            [results_by_start[shard_start] for shard_start in sorted(results_by_start)]
        )

    def _acquire_episode_workers(self, episode_count: int) -> list[Worker]:
        """Return the workers for whole episodes, or none if this process should run them."""
        should_parallelize = (
            self._are_workers_requested
            or self._serial_seconds > _MIN_SERIAL_SECONDS_FOR_WORKERS
            or bool(self._pool.workers)
        )
        if not should_parallelize:
            return []
        job_count = min(episode_count, self._max_episode_workers)
        return self._pool.acquire_workers(job_count, wait=self._are_workers_requested)

    def _get_shard_size(self, remaining_count: int, worker_count: int) -> int:
        """Return how many of the remaining episodes to assign next."""
        if worker_count:
            return get_guided_shard_size(remaining_count, worker_count)
        shard_size = min(remaining_count, MAX_SHARD_SIZE)
        if self._max_episode_workers == 1:
            return shard_size
        return min(shard_size, _SERIAL_EPISODES_PER_ENV * self._parallel_env_count)

    @override
    def recreate_envs(self, *, sequential: bool) -> None:
        if sequential:
            self._pool.max_size = 1
            self.close()
        self._local_runner.close()
        for worker in self._pool.workers:
            worker.call_method("close")
        self.replace_env_updates(0, [])

    @override
    def has_state_leak(self) -> bool:
        if self._local_runner.has_state_leak():
            return True
        return any(worker.call_method("has_state_leak") for worker in self._pool.workers)

    @override
    def close(self) -> None:
        with closing(self._local_runner):
            self._pool.close()


class InProcessSampler:
    """A `RolloutSampler` whose envs belong to a runner in this process."""

    def __init__(
        self,
        sampler_id: int,
        runner: EnvRunner,
        members: np.ndarray,
        seeds: np.ndarray,
        hidden_size: int,
    ) -> None:
        """Create the envs in `runner`. See `EnvRunner.create_sampler` for the other arguments."""
        self._sampler_id = sampler_id
        self._runner = runner
        self.has_restored_episodes = True
        runner.create_sampler(sampler_id, members, seeds, hidden_size)

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step every env `horizon` times. See `RolloutSampler.collect_rollout`."""
        return self._runner.collect_rollout(self._sampler_id, policy, noise)

    def state_dict(self) -> SamplerState:
        """Return the arrays from which the episodes in progress can be restored."""
        return self._runner.get_sampler_state(self._sampler_id)

    def load_state_dict(self, state: SamplerState) -> None:
        """Restore the episodes in progress, and set `has_restored_episodes`."""
        self.has_restored_episodes = self._runner.load_sampler_state(self._sampler_id, state)


class MultiprocessSampler:
    """A `RolloutSampler` whose envs are split evenly over worker processes."""

    def __init__(
        self,
        sampler_id: int,
        workers: Sequence[Worker],
        members: np.ndarray,
        seeds: np.ndarray,
        hidden_size: int,
    ) -> None:
        """Create the envs in `workers`. See `EnvRunner.create_sampler` for the other arguments."""
        self._sampler_id = sampler_id
        self._workers = workers
        self._shards = split_envs(members, seeds, len(workers))
        self.has_restored_episodes = True
        for worker, shard in zip(workers, self._shards, strict=True):
            worker.send_request(
                "create_sampler", sampler_id, shard.members, shard.seeds, hidden_size
            )
        self._gather_replies()

    def _gather_replies(self) -> list[Any]:
        return [worker.receive_reply() for worker in self._workers]

    def collect_rollout(self, policy: PolicyParams, noise: np.ndarray) -> Rollout:
        """Step every env `horizon` times. See `RolloutSampler.collect_rollout`."""
        for worker, shard in zip(self._workers, self._shards, strict=True):
            worker.send_request(
                "collect_rollout_without_pixels",
                self._sampler_id,
                policy.select_members(shard.member_slice),
                noise[shard.env_slice],
            )
        rollout = Rollout.concatenate(self._gather_replies())
        pixel_count = policy.architecture.observation.pixel_count
        if not pixel_count:
            return rollout

        env_count, step_count, _ = rollout.inputs.pixels.shape
        pixels = np.empty((env_count, step_count, pixel_count), rollout.inputs.pixels.dtype)
        for worker, shard in zip(self._workers, self._shards, strict=True):
            for env_pixels in pixels[shard.env_slice]:
                env_pixels[:] = worker.call_method("pop_env_pixels")
        return rollout.with_pixels(pixels)

    def state_dict(self) -> SamplerState:
        """Return the merged state of all shards, which any number of workers can load."""
        for worker in self._workers:
            worker.send_request("get_sampler_state", self._sampler_id)
        return merge_sampler_states(self._gather_replies())

    def load_state_dict(self, state: SamplerState) -> None:
        """Restore the episodes in progress, and set `has_restored_episodes`."""
        shard_states = split_sampler_state(state, self._shards)
        for worker, shard_state in zip(self._workers, shard_states, strict=True):
            worker.send_request("load_sampler_state", self._sampler_id, shard_state)
        self.has_restored_episodes = all(self._gather_replies())
