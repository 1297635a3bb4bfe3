"""A batch made of one or more vector envs, which writes into the rows of a `PolicyInput`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.envs.arrays import identity, to_numpy
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.observations import (
    PolicyInput,
    create_batch_observation_writer,
    create_observation_writer,
)
from hybrid_search.envs.step_counter import CountingWorker, StepCounter
from hybrid_search.envs.vector import VectorEnvAdapter, VectorStep


class BatchStep(NamedTuple):
    """The result of one step of a `VectorBatch`. The arrays have the shape `[row_count]`.

    Attributes:
        rewards: The rewards, which are 0 where `is_transition` is False.
        terminated: Whether the episode reached a terminal state.
        done: Whether the episode terminated or was truncated.
        is_transition: False where the step only performed the sub-env's autoreset.
        final_inputs: The policy input after the last step of each truncated episode, by row.
        episode_infos: The info of each episode that ended, by row, if the env reports any.
    """

    rewards: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    is_transition: np.ndarray
    final_inputs: dict[int, PolicyInput]
    episode_infos: dict[int, EpisodeInfo]


def _create_adapter(
    factory: EnvFactory, num_envs: int, thread_count: int, step_counter: StepCounter
) -> VectorEnvAdapter:
    adapter = factory(num_envs=num_envs).adapter
    adapter.step_counter = step_counter
    adapter.set_thread_count(thread_count)
    return adapter


class _IsolatedAdapter:
    """A `VectorEnvAdapter` in a worker process."""

    def __init__(
        self, factory: EnvFactory, num_envs: int, thread_count: int, step_counter: StepCounter
    ) -> None:
        create_adapter = partial(_create_adapter, factory, num_envs, thread_count)
        self._worker = CountingWorker(create_adapter, step_counter)

    def get_num_envs(self) -> int:
        return self._worker.call_method("get_num_envs")

    def apply_updates(self, entries: Sequence[str]) -> None:
        self._worker.call_method("apply_updates", entries)

    def reset(self, seeds: np.ndarray) -> tuple[Any, np.ndarray | None]:
        return self._worker.call_method("reset", seeds)

    def step(self, actions: np.ndarray, *, keep_final_observations: bool) -> VectorStep:
        return self._worker.call_method(
            "step", actions, keep_final_observations=keep_final_observations
        )

    def close(self) -> None:
        self._worker.close()


class VectorBatch:
    """As many instances of a vector env as are needed for a number of parallel envs.

    Attributes:
        row_count: The total number of sub-envs. It exceeds the requested number if the env has a
            fixed size that does not divide that number.
        inputs: The current observations, masks and hidden states, with `row_count` rows.
        has_tensors: Whether `inputs` and the actions are torch tensors on the env's device.
        to_device: Moves a NumPy array to where `inputs` and the actions are.
        env_updates: The log of env updates.
        update_count: The number of its entries that have been applied.
    """

    def __init__(
        self,
        descriptor: EnvDescriptor,
        num_envs: int,
        hidden_size: int,
        step_counter: StepCounter,
        thread_count: int,
        env_updates: Sequence[str] = (),
    ) -> None:
        """Build the vector envs, and allocate the inputs.

        Args:
            descriptor: The descriptor of a vector env.
            num_envs: The minimum number of sub-envs.
            hidden_size: The size of the policy's hidden state, or 0 if it has none.
            step_counter: The counter to which the sub-envs' steps are added.
            thread_count: The number of threads of an EnvPool env.
            env_updates: The log of env updates, which the caller may extend.
        """
        self.env_updates = env_updates
        self.update_count = 0
        self.row_count = 0
        self._adapters: list[Any] = []
        self._row_slices: list[slice] = []
        try:
            self._create_adapters(descriptor, num_envs, thread_count, step_counter)
        except BaseException:
            self.close()
            raise

        self.has_tensors = descriptor.is_gpu_resident
        self.to_device: Callable[[np.ndarray], Any] = identity
        if self.has_tensors:
            for adapter in self._adapters:
                adapter.enable_tensor_mode()
                self.to_device = adapter.to_env_array

        space = descriptor.observation_space
        layout = descriptor.observation_layout
        offset = descriptor.observation_offset
        mask_size = descriptor.action_layout.mask_size
        host_inputs = PolicyInput.create_empty(self.row_count, layout, mask_size, hidden_size)
        self.inputs: Any = host_inputs.map_arrays(self.to_device)
        self._has_hidden_state = hidden_size > 0
        self._write_observations = create_batch_observation_writer(
            space, layout, offset, self.inputs
        )
        self._final_input_buffer = PolicyInput.create_empty(1, layout, mask_size, hidden_size)
        self._write_final_observation = create_observation_writer(
            space, layout, offset, self._final_input_buffer
        )

    def _create_adapters(
        self, descriptor: EnvDescriptor, num_envs: int, thread_count: int, step_counter: StepCounter
    ) -> None:
        create_adapter = _IsolatedAdapter if descriptor.is_isolated else _create_adapter
        while self.row_count < num_envs:
            adapter = create_adapter(descriptor.factory, num_envs, thread_count, step_counter)
            self._adapters.append(adapter)
            first_row = self.row_count
            self.row_count += adapter.get_num_envs()
            self._row_slices.append(slice(first_row, self.row_count))

    def _write_inputs(self, rows: slice, observations: Any, masks: np.ndarray | None) -> None:
        self._write_observations(rows, observations)
        if masks is not None:
            self.inputs.masks[rows] = self.to_device(masks)

    def advance_updates(self, update_count: int) -> None:
        """Apply those of the first `update_count` env updates that are still pending."""
        if update_count > self.update_count:
            for adapter in self._adapters:
                adapter.apply_updates(self.env_updates[self.update_count : update_count])
            self.update_count = update_count

    def reset(self, seeds: np.ndarray) -> None:
        """Reset all sub-envs and hidden states. `seeds` is repeated to fill `row_count` rows."""
        seeds = np.resize(seeds, self.row_count)
        for adapter, rows in zip(self._adapters, self._row_slices, strict=True):
            observations, masks = adapter.reset(seeds[rows])
            self._write_inputs(rows, observations, masks)
        self.inputs.hidden_state[:] = 0

    def step(self, actions: np.ndarray, *, keep_final_inputs: bool = True) -> BatchStep:
        """Step all sub-envs, and clear the hidden state of those that start a new episode.

        Args:
            actions: Flat actions in env units, of shape `[row_count, action_size]`.
            keep_final_inputs: Whether to return the last inputs of truncated episodes, which are
                needed only to bootstrap values.
        """
        steps: list[VectorStep] = []
        final_inputs: dict[int, PolicyInput] = {}
        episode_infos: dict[int, EpisodeInfo] = {}
        for index, adapter in enumerate(self._adapters):
            rows = self._row_slices[index]
            step = adapter.step(actions[rows], keep_final_observations=keep_final_inputs)
            steps.append(step)
            self._write_inputs(rows, step.observations, step.masks)
            for env_index, episode_info in step.episode_infos.items():
                episode_infos[rows.start + env_index] = episode_info
            if step.final_observations:
                final_inputs |= self._create_final_inputs(step.final_observations, rows.start)

        batch_step = _merge_steps(steps, final_inputs, episode_infos)
        if self._has_hidden_state:
            self.inputs.hidden_state[batch_step.done | ~batch_step.is_transition] = 0
        return batch_step

    def _create_final_inputs(
        self, final_observations: dict[int, Any], first_row: int
    ) -> dict[int, PolicyInput]:
        """Pair each final observation with its row's hidden state, before that is cleared."""
        hidden_states = to_numpy(self.inputs.hidden_state)
        buffer = self._final_input_buffer
        final_inputs = {}
        for env_index, observation in final_observations.items():
            row = first_row + env_index
            self._write_final_observation(0, observation)
            buffer.hidden_state[0] = hidden_states[row]
            final_inputs[row] = buffer.map_arrays(lambda array: array[0].copy())
        return final_inputs

    def close(self) -> None:
        """Close all vector envs, even if closing one of them raises."""
        with ExitStack() as stack:
            while self._adapters:
                stack.callback(self._adapters.pop().close)


def _merge_steps(
    steps: list[VectorStep],
    final_inputs: dict[int, PolicyInput],
    episode_infos: dict[int, EpisodeInfo],
) -> BatchStep:
    if len(steps) == 1:  # The usual case needs no copies.
        (step,) = steps
        return BatchStep(
            step.rewards,
            step.terminated,
            step.done,
            step.is_transition,
            final_inputs,
            episode_infos,
        )
    return BatchStep(
        rewards=np.concatenate([step.rewards for step in steps]),
        terminated=np.concatenate([step.terminated for step in steps]),
        done=np.concatenate([step.done for step in steps]),
        is_transition=np.concatenate([step.is_transition for step in steps]),
        final_inputs=final_inputs,
        episode_infos=episode_infos,
    )
