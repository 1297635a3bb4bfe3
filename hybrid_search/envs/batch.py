"""Batches of envs that can be reset and stepped individually. They never autoreset."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.instance import AnyEnvInstance, IsolatedEnvInstance
from hybrid_search.envs.observations import PolicyInput, create_observation_writer
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.trace import is_deterministic, record_trace
from hybrid_search.errors import EnvError


class EpisodeEnd(NamedTuple):
    """An episode that has just ended.

    Attributes:
        env_index: The env that ran the episode.
        terminated: True if the episode reached a terminal state, and False if it was truncated.
        episode_info: The last values and the sums of the scalars in its `info`.
    """

    env_index: int
    terminated: bool
    episode_info: EpisodeInfo


class EnvBatch(ABC):
    """A batch of envs. `reset` and `step` write each env's results into its row of two buffers.

    Attributes:
        descriptor: The env that is batched.
        inputs: The current observations and action masks, with `num_envs` rows.
        rewards: The reward of each env's last step, of shape `[num_envs]`.
        env_updates: The log of env updates. It is empty if the back end does not support them.
        update_counts: The number of its entries that each env has applied.
    """

    def __init__(self, descriptor: EnvDescriptor, num_envs: int, step_counter: StepCounter) -> None:
        """Allocate the buffers for `num_envs` envs, whose steps are added to `step_counter`."""
        self.descriptor = descriptor
        self._step_counter = step_counter
        self.inputs = PolicyInput.create_empty(
            num_envs, descriptor.observation_layout, descriptor.action_layout.mask_size
        )
        self.rewards = np.zeros(num_envs)
        self.env_updates: Sequence[str] = ()
        self.update_counts = [0] * num_envs

    def advance_updates(self, env_index: int, update_count: int) -> None:
        """Apply to one env those of the first `update_count` env updates that it lacks."""
        self.update_counts[env_index] = update_count

    @abstractmethod
    def reset(self, env_indices: list[int], seeds: np.ndarray) -> None:
        """Start a new episode in some of the envs.

        Args:
            env_indices: The envs to reset.
            seeds: A seed for every env of the batch, of shape `[num_envs]`.
        """

    @abstractmethod
    def step(self, env_indices: list[int], actions: np.ndarray) -> list[EpisodeEnd]:
        """Step some of the envs.

        Args:
            env_indices: The envs to step.
            actions: A flat action in env units for every env, of shape `[num_envs, action_size]`.

        Returns:
            The episodes that ended at this step.
        """

    def has_state_leak(self) -> bool:
        """Return whether use has changed how an instance responds. This ends running episodes."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Close all envs."""


class GymnasiumBatch(EnvBatch):
    """A batch of Gymnasium envs. Each instance is built at its first reset, and then kept."""

    def __init__(
        self,
        descriptor: EnvDescriptor,
        num_envs: int,
        step_counter: StepCounter,
        env_updates: Sequence[str] = (),
    ) -> None:
        """Allocate the buffers, without building any instance. The caller extends `env_updates`."""
        super().__init__(descriptor, num_envs, step_counter)
        self.env_updates = env_updates
        self._instances: dict[int, AnyEnvInstance] = {}
        self._write_observation = create_observation_writer(
            descriptor.observation_space,
            descriptor.observation_layout,
            descriptor.observation_offset,
            self.inputs,
        )

    def advance_updates(self, env_index: int, update_count: int) -> None:
        """Apply the pending updates now, or when the env's instance is built."""
        previous_count = self.update_counts[env_index]
        if env_index in self._instances and update_count > previous_count:
            self._instances[env_index].apply_updates(self.env_updates[previous_count:update_count])
        super().advance_updates(env_index, update_count)

    def reset(self, env_indices: list[int], seeds: np.ndarray) -> None:
        """Start a new episode in the envs `env_indices`, building instances where needed."""
        instances = self._instances
        for env_index in env_indices:
            if env_index not in instances:
                instances[env_index] = self.descriptor.create_instance(self._step_counter)
            elif not self.descriptor.reuse_instances:
                instances[env_index].recreate_env()
            else:
                continue
            if update_count := self.update_counts[env_index]:
                instances[env_index].apply_updates(self.env_updates[:update_count])
        for env_index in env_indices:
            observation, mask = instances[env_index].reset(int(seeds[env_index]))
            self._write_observation(env_index, observation)
            if (mask is not None) != self.descriptor.action_layout.is_masked:
                raise EnvError("the env provides an action mask in some episodes only.")
            if mask is not None:
                self.inputs.masks[env_index] = mask

    def step(self, env_indices: list[int], actions: np.ndarray) -> list[EpisodeEnd]:
        """Step the envs `env_indices`: one after another, or in parallel if they are isolated."""
        instances = self._instances
        write_observation = self._write_observation
        rewards = self.rewards
        if self.descriptor.is_isolated:
            for env_index in env_indices:
                instances[env_index].step_async(actions[env_index])  # type: ignore[union-attr]
        episode_ends = []
        for env_index in env_indices:
            result = instances[env_index].step(actions[env_index])
            observation, mask, reward, terminated, episode_info = result
            rewards[env_index] = reward
            write_observation(env_index, observation)
            if episode_info is not None:
                episode_ends.append(EpisodeEnd(env_index, terminated, episode_info))
            elif mask is not None:
                self.inputs.masks[env_index] = mask
        return episode_ends

    def has_state_leak(self) -> bool:
        """Return whether the first instance fails to reproduce the trace of an unused one."""
        descriptor = self.descriptor
        if not (self._instances and descriptor.reuse_instances):
            return False
        trace = descriptor.trace
        if update_count := self.update_counts[0]:  # The probe's trace predates the updates.
            with closing(descriptor.create_instance(self._step_counter)) as new_instance:
                new_instance.apply_updates(self.env_updates[:update_count])
                trace = record_trace(new_instance, descriptor.spaces, len(trace))
        return not is_deterministic(self._instances[0], descriptor.spaces, trace)

    def close(self) -> None:
        """Close all instances, even if closing one of them raises."""
        with ExitStack() as stack:
            while self._instances:
                _, instance = self._instances.popitem()
                stack.callback(instance.close)
                if isinstance(instance, IsolatedEnvInstance):
                    # All workers are asked first, so that they shut down in parallel.
                    instance.worker.request_shutdown()
