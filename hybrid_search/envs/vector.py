"""An adapter that gives a Gymnasium vector env one interface for all three autoreset modes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from hybrid_search.envs.actions import create_batch_action_converter
from hybrid_search.envs.arrays import (
    create_array_converter,
    get_row,
    get_torch_device,
    identity,
    to_numpy,
)
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.masks import MaskConverter, MaskGetter
from hybrid_search.envs.observation_masks import (
    MASK_KEY,
    MASK_METHOD,
    create_mask_extractor,
    has_mask_key,
)
from hybrid_search.envs.pytree import tree_map
from hybrid_search.envs.seeded_pool import SeededEnvPool
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.updates import apply_env_updates
from hybrid_search.envs.vector_info import VectorInfoAccumulator
from hybrid_search.errors import ConfigError

# The vector envs that are made of ordinary `gymnasium.Env` instances.
_INSTANCE_VECTOR_ENVS = SyncVectorEnv | AsyncVectorEnv
# An episode may have only one step, so the first step may leave another autoreset pending.
_MAX_FLUSH_STEPS = 2


class VectorStep(NamedTuple):
    """The result of one step of a vector env. Arrays have a leading axis of length `num_envs`.

    Attributes:
        observations: The observations to act on next.
        masks: The flat action masks for `observations`, or None if the env has none.
        rewards: The rewards, which are 0 where `is_transition` is False.
        terminated: Whether the episode reached a terminal state.
        done: Whether the episode terminated or was truncated.
        is_transition: False where the step only performed the sub-env's autoreset.
        final_observations: The last observation of each truncated episode, by env index.
        episode_infos: The info of each episode that ended, by env index, if the env reports any.
    """

    observations: Any
    masks: np.ndarray | None
    rewards: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    is_transition: np.ndarray
    final_observations: dict[int, Any]
    episode_infos: dict[int, EpisodeInfo]


def copy_observation(observation: Any) -> Any:
    """Copy every leaf of an observation, since an env may reuse its buffers."""
    return tree_map(np.array, observation)


class VectorEnvAdapter:
    """Steps a vector env on flat actions, whatever its autoreset mode and array library.

    Attributes:
        env: The vector env.
        num_envs: The number of its sub-envs.
        needs_autoreset: Where the next step will only reset the sub-env, of shape `[num_envs]`.
        to_env_array: Converts NumPy pytrees to the env's array library and device.
        step_counter: The counter to which the sub-envs' steps are added. The owner replaces it.
    """

    def __init__(self, env: VectorEnv, *, use_masks: bool, find_hidden_masks: bool) -> None:
        """Wrap a vector env.

        Args:
            env: The vector env.
            use_masks: Whether to read the env's action masks.
            find_hidden_masks: Whether a vector wrapper may provide the masks.
        """
        self.env = env
        self.num_envs = env.num_envs
        # The attribute has priority, because Gymnasium's vector envs share one `metadata` dict
        # among all instances of a class.
        declared_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared_mode))
        self._convert_actions = create_batch_action_converter(env.single_action_space)
        self._info_accumulator = VectorInfoAccumulator(
            self.num_envs, is_same_step=self._mode is AutoresetMode.SAME_STEP
        )
        self._mask_converter = MaskConverter(env.single_action_space)
        self._mask_size = self._mask_converter.size if use_masks else 0
        self._searches_wrappers = find_hidden_masks
        self._get_masks: MaskGetter | None = None
        self._convert_observations: Callable[[Any], Any] = to_numpy
        self._last_actions: Any = None
        self.needs_autoreset = np.zeros(self.num_envs, bool)
        self.to_env_array: Callable[[Any], Any] = identity
        self.step_counter = StepCounter()
        self._has_instances = isinstance(env.unwrapped, _INSTANCE_VECTOR_ENVS)

    def detect_tensor_device_type(self) -> str | None:
        """Reset the env, and return its observations' device type if they are torch tensors."""
        observations, _ = self.env.reset(seed=0)
        device = get_torch_device(observations)
        return device.type if device else None

    def enable_tensor_mode(self) -> None:
        """Reset the env, and from then on leave observations and actions as torch tensors."""
        self._convert_observations = identity
        observations, _ = self.env.reset(seed=0)
        self.to_env_array = create_array_converter(observations)

    def set_thread_count(self, thread_count: int) -> None:
        """Limit the threads of an EnvPool env. Any other env chooses its own."""
        if isinstance(self.env.unwrapped, SeededEnvPool):
            self.env.unwrapped.thread_count = thread_count

    def get_num_envs(self) -> int:
        """Return `num_envs`, for a caller in another process that can only call methods."""
        return self.num_envs

    def apply_updates(self, entries: Sequence[str]) -> None:
        """Apply entries of a log of env updates. See `apply_env_updates`."""
        apply_env_updates(self.env, entries)

    def reset(self, seeds: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """Reset all sub-envs.

        Args:
            seeds: One seed for each sub-env. The `VectorEnv` API guarantees only a single seed, so
                an env that is not known to accept a list receives the first one.

        Returns:
            The observations, and the `[num_envs, mask_size]` masks or None.
        """
        accepts_seed_list = isinstance(self.env.unwrapped, _INSTANCE_VECTOR_ENVS | SeededEnvPool)
        seed: Any = seeds.tolist() if accepts_seed_list else int(seeds[0])
        if self.needs_autoreset.any() and not (accepts_seed_list or self._get_masks):
            self._flush_autoresets(seed)
        raw_observations, info = self.env.reset(seed=seed)
        self.to_env_array = create_array_converter(raw_observations)
        observations = self._convert_observations(raw_observations)
        self.needs_autoreset = np.zeros(self.num_envs, bool)
        self._info_accumulator.clear()
        if self._mask_size:
            self._get_masks = self._find_mask_getter(info)
        return observations, self._read_masks(observations, info, self.needs_autoreset)

    def _flush_autoresets(self, seed: int) -> None:
        """Consume the autoresets that stay pending across `reset`.

        Some envs, such as Gymnasium's JAX envs, would otherwise take the first step of a new
        episode for an autoreset.
        """
        self.env.reset(seed=seed)
        for _ in range(_MAX_FLUSH_STEPS):
            _, _, terminated, truncated, _ = self._step_env(self._last_actions)
            if not (to_numpy(terminated).any() or to_numpy(truncated).any()):
                break

    def _step_env(self, actions: np.ndarray) -> Any:
        self.step_counter.count += self.num_envs
        if self._has_instances:  # Their autoreset calls a sub-env's `reset` instead of its `step`.
            self.step_counter.count -= int(np.count_nonzero(self.needs_autoreset))
        return self.env.step(self.to_env_array(self._convert_actions(actions)))

    def _find_mask_getter(self, info: Any) -> MaskGetter | None:
        env: Any = self.env
        observation_space = env.single_observation_space
        extract_masks = create_mask_extractor(
            observation_space, env.single_action_space, is_batched=True
        )
        if extract_masks and has_mask_key(observation_space):
            return lambda observations, _: extract_masks(observations)

        provider = env if self._searches_wrappers else env.unwrapped
        while isinstance(provider, VectorWrapper) and not hasattr(provider, MASK_METHOD):
            provider = provider.env
        if callable(getattr(provider, MASK_METHOD, None)):
            return lambda *_: provider.action_masks()
        if hasattr(provider, MASK_METHOD):
            return lambda *_: provider.action_masks
        if self._has_instances and provider.call("has_wrapper_attr", MASK_METHOD)[0]:
            return lambda *_: provider.call(MASK_METHOD)
        if isinstance(info, Mapping) and MASK_KEY in info:
            return lambda _, step_info: step_info[MASK_KEY]
        return None

    def _read_masks(self, observations: Any, info: Any, is_skipped: np.ndarray) -> Any:
        """Return `[num_envs, mask_size]` boolean masks, or None if the env has none.

        A skipped sub-env takes no real action and may provide no mask, so its row is all True.
        """
        if not self._get_masks:
            return None
        masks = np.ones((self.num_envs, self._mask_size), bool)
        if is_skipped.all():
            return masks
        raw_masks = self._get_masks(observations, info)
        if getattr(raw_masks, "shape", None) == masks.shape:
            masks = (to_numpy(raw_masks) != 0) | is_skipped[:, None]
            return self._mask_converter.fill_empty_components(masks)
        for env_index in np.flatnonzero(~is_skipped).tolist():
            if isinstance(raw_masks, Mapping):
                raw_mask = get_row(raw_masks, env_index)
            else:
                raw_mask = raw_masks[env_index]
            masks[env_index] = self._mask_converter.flatten_mask(raw_mask)
        return self._mask_converter.fill_empty_components(masks)

    def step(self, actions: np.ndarray, *, keep_final_observations: bool = True) -> VectorStep:
        """Step all sub-envs.

        Args:
            actions: Flat actions in env units, of shape `[num_envs, action_size]`.
            keep_final_observations: Whether to return the last observations of truncated episodes.

        Raises:
            ConfigError: If the env's results contradict its size or its autoreset mode.
        """
        self._last_actions = actions
        raw_observations, rewards, terminated, truncated, info = self._step_env(actions)
        observations = self._convert_observations(raw_observations)
        is_transition = ~self.needs_autoreset
        rewards = np.where(is_transition, self._to_flat_array(rewards), 0.0)
        terminated = np.logical_and(self._to_flat_array(terminated), is_transition)
        truncated = np.logical_and(self._to_flat_array(truncated), is_transition)
        done = terminated | truncated

        # After a same-step autoreset, the observations and masks belong to the new episodes.
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        is_skipped = np.zeros_like(done) if is_same_step else done
        masks = self._read_masks(observations, info, is_skipped)

        final_observations = {}
        episode_infos = self._info_accumulator.add_step(info, is_transition, done)
        if done.any():
            truncated_indices = []
            if keep_final_observations:
                truncated_indices = np.flatnonzero(done & ~terminated).tolist()
            final_observations = self._get_final_observations(observations, info, truncated_indices)
            if self._mode is AutoresetMode.DISABLED:
                raw_observations, info = self.env.reset(options={"reset_mask": done.copy()})
                observations = self._convert_observations(raw_observations)
                if masks is not None:
                    masks &= self._read_masks(observations, info, ~done)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.needs_autoreset = done
        return VectorStep(
            observations,
            masks,
            rewards,
            terminated,
            done,
            is_transition,
            final_observations,
            episode_infos,
        )

    def _to_flat_array(self, values: Any) -> np.ndarray:
        """Convert rewards or done flags to a NumPy array of shape `[num_envs]`."""
        array = to_numpy(values)
        if array.size != self.num_envs:
            raise ConfigError(
                f"the vector env has num_envs={self.num_envs}, but its `step` returned rewards or "
                f"done flags of shape {array.shape}."
            )
        return array.reshape(self.num_envs)

    def _get_final_observations(
        self, observations: Any, info: Any, truncated_indices: list[int]
    ) -> dict[int, Any]:
        final_batch = info.get("final_obs") if isinstance(info, Mapping) else None
        if self._mode is not AutoresetMode.SAME_STEP:
            if final_batch is not None:
                raise ConfigError(
                    "the vector env returns info['final_obs'], so it seems to reset within `step`. "
                    "Declare that with metadata['autoreset_mode'] = AutoresetMode.SAME_STEP."
                )
            final_batch = observations
        elif truncated_indices and final_batch is None:
            raise ConfigError(
                "the vector env truncated an episode and reset it in the same step, without "
                "info['final_obs']. PPO needs that observation to bootstrap the episode's value."
            )
        if not truncated_indices:
            return {}
        final_batch = to_numpy(final_batch)
        return {
            env_index: copy_observation(to_numpy(get_row(final_batch, env_index)))
            for env_index in truncated_indices
        }

    def close(self) -> None:
        """Close the vector env."""
        self.env.close()
