"""The interface through which every algorithm runs every env, locally or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hybrid_search.envs.descriptor import FALLBACK_TIME_LIMIT, EnvDescriptor, warn_about_truncation
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.sharding import MAX_SHARD_SIZE
from hybrid_search.rollouts.types import (
    EndlessEpisodeError,
    EpisodeOptions,
    EpisodeResults,
    RolloutSampler,
)

_DEFAULT_PARALLEL_ENV_COUNT = 4
"""Enough to amortize a call to the policy, and few enough for an env that is costly to create."""


def get_parallel_env_count(
    descriptor: EnvDescriptor, cpu_count: int, *, is_evaluation: bool
) -> int:
    """Return the number of instances on which one runner runs whole episodes in lockstep.

    An env that may keep state between episodes gets one instance, because it reaches all of its
    data or levels only if it runs its episodes sequentially.

    Args:
        descriptor: The env.
        cpu_count: The number of CPUs that the runner may use.
        is_evaluation: Whether the episodes evaluate a policy, as opposed to training it.
    """
    if descriptor.backend == "envpool":
        return MAX_SHARD_SIZE
    if descriptor.is_isolated:  # Each instance is a process.
        return 1 if is_evaluation else cpu_count
    if descriptor.nondeterminism_reason:
        return 1
    if is_evaluation and not descriptor.is_known_deterministic:
        return 1
    return _DEFAULT_PARALLEL_ENV_COUNT


class RolloutExecutor(ABC):
    """Runs whole episodes and creates rollout samplers for one env.

    For a deterministic env, no result depends on how the work is distributed.

    Attributes:
        is_remote: Whether the envs run on other machines, where sending parameters is costly.
        descriptor: The env.
        truncate_at: The maximum length of whole episodes. It is None until an env without a time
            limit fails to end an episode. It belongs in checkpoints.
        env_updates: The log of env updates, which `envs/updates.py` describes.
    """

    is_remote: ClassVar[bool] = False

    def __init__(self, descriptor: EnvDescriptor) -> None:
        """Create an executor for the env `descriptor`."""
        self.descriptor = descriptor
        self.truncate_at: int | None = None
        self.env_updates: list[str] = []
        self._step_counter = StepCounter()

    @property
    def step_count(self) -> int:
        """All calls of the env's `step` through this executor and its samplers, in any process.

        It includes the steps that return no data: checks, replays and discarded steps. It remains
        readable after `close`.
        """
        return self._step_counter.count

    def replace_env_updates(self, start: int, entries: Sequence[str]) -> None:
        """Replace `env_updates` from index `start` on. Only `recreate_envs` may remove entries.

        Every instance, in any process, applies the new entries before its next step.
        """
        self.env_updates[start:] = entries

    @abstractmethod
    def warm_up(self, policy: PolicyParams) -> None:
        """Compile or load the kernels, so that the run's clock measures only training."""

    @abstractmethod
    def create_sampler(
        self, members: np.ndarray, seeds: np.ndarray, horizon: int, hidden_size: int = 0
    ) -> RolloutSampler:
        """Create envs whose episodes continue from one rollout to the next.

        Args:
            members: The member that acts in each env, `[envs]`, in ascending order from 0.
            seeds: The seed of each env's first episode, `[envs]`. Later seeds count up from it.
            horizon: The expected steps per env and rollout, which determines whether worker
                processes are worth their overhead.
            hidden_size: The size of the policy's hidden state, or 0 if it is not recurrent.

        Returns:
            The sampler. Its envs are closed with the executor.
        """

    def run_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        *,
        record_moments: bool = False,
        record_transitions: bool = False,
        max_steps: int | None = None,
    ) -> EpisodeResults:
        """Run whole episodes with deterministic actions.

        If an env without a time limit fails to end an episode, this method logs a warning and
        truncates these and all later episodes at `FALLBACK_TIME_LIMIT` steps.

        Args:
            policy: The parameters of all members.
            members: The member that runs each episode, `[episodes]`.
            seeds: The env seed of each episode, `[episodes]`.
            record_moments: Whether to sum the observations and their squares.
            record_transitions: Whether to return each episode as a `Segment`.
            max_steps: The length at which this call's episodes are truncated, or None.

        Returns:
            The results, in the order of `seeds`.

        Raises:
            DivergenceError: If an observation, a reward or the policy's output is not finite.
        """

        def dispatch_episodes() -> EpisodeResults:
            truncate_at = min(filter(None, (max_steps, self.truncate_at)), default=None)
            options = EpisodeOptions(
                record_moments=record_moments,
                record_transitions=record_transitions,
                truncate_at=truncate_at,
            )
            return self._dispatch_episodes(policy, members, seeds, options)

        try:
            return dispatch_episodes()
        except EndlessEpisodeError:
            warn_about_truncation(self.descriptor.id)
        # All episodes are rerun, or the results would depend on which of them had finished first.
        self.truncate_at = FALLBACK_TIME_LIMIT
        return dispatch_episodes()

    @abstractmethod
    def _dispatch_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        """Run the episodes once. The arguments are those of `EnvRunner.run_episodes`."""

    @abstractmethod
    def recreate_envs(self, *, sequential: bool) -> None:
        """Make later episodes use new instances without updates, in one process if `sequential`."""

    @abstractmethod
    def has_state_leak(self) -> bool:
        """Return whether past episodes have changed how the env responds.

        The check steps the instances, so it ends the samplers' episodes in progress.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the envs and any worker processes."""
