"""One env that is stepped on flat actions, in this process or in a process of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import psutil

from hybrid_search.compiled_env import CompiledEnv
from hybrid_search.envs.actions import create_action_converter
from hybrid_search.envs.factory import EnvFactory, get_time_limit, iter_wrapper_chain
from hybrid_search.envs.fingerprint import get_module_versions
from hybrid_search.envs.info import EpisodeInfo, InfoStatistics, add_step_info, extract_episode_info
from hybrid_search.envs.masks import MaskReader
from hybrid_search.envs.single_env_view import SingleEnvView
from hybrid_search.envs.spaces import create_observation_flattener
from hybrid_search.envs.step_counter import CountingWorker, StepCounter
from hybrid_search.envs.updates import apply_env_updates
from hybrid_search.errors import ConfigError

# These are plain tuples, like Gymnasium's, because one is built at every env step.
type ResetResult = tuple[Any, np.ndarray | None]
"""`(observation, mask)`. The flat action mask is None if the env has none."""
type StepResult = tuple[Any, np.ndarray | None, float, bool, EpisodeInfo | None]
"""`(observation, mask, reward, terminated, episode_info)`.

`episode_info` is None until the episode ends, and `mask` is None when it ends.
"""

type EnvKind = Literal["gymnasium", "compiled", "vector"]

# A kernel counts steps itself, and the other two wrappers only check how the env is called.
_KERNEL_SAFE_WRAPPERS = (
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
)


@dataclass(frozen=True, kw_only=True)
class EnvProperties:
    """What can be read from a newly built env without running an episode.

    Attributes:
        observation_space: The observation space of a single env.
        action_space: The action space of a single env.
        time_limit: The maximum length of an episode, if the env declares one.
        reward_threshold: The return at which the env's spec considers it solved.
        versions: The version of each third-party or user module that the env comes from.
        process_bytes: The unshared memory of the process that holds the env.
        kind: Whether it is an ordinary env, a `CompiledEnv` that a kernel can run, or a vector env.
        fixed_num_envs: The size of a vector env whose size cannot be chosen.
        tensor_device_type: The device type of a vector env's observations, if they are tensors.
    """

    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None
    reward_threshold: float | None
    versions: dict[str, str]
    process_bytes: int
    kind: EnvKind
    fixed_num_envs: int | None
    tensor_device_type: str | None


def _is_plain_compiled_env(env: gym.Env) -> bool:
    """Return whether a kernel that calls the env's compiled functions would bypass nothing."""
    *wrappers, base_env = iter_wrapper_chain(env)
    inherits_reset = getattr(base_env.reset, "__func__", None) is CompiledEnv.reset
    inherits_step = getattr(base_env.step, "__func__", None) is CompiledEnv.step
    has_safe_wrappers = all(type(wrapper) in _KERNEL_SAFE_WRAPPERS for wrapper in wrappers)
    return inherits_reset and inherits_step and has_safe_wrappers


def _create_legacy_api_error(symptom: str) -> ConfigError:
    return ConfigError(
        f"the env {symptom}, as in Gym before 0.26. Gymnasium's `reset(*, seed, options)` returns "
        "(observation, info), and its `step` (observation, reward, terminated, truncated, info)."
    )


def _convert_array_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except TypeError, ValueError:
        raise ConfigError(f"the env returned the reward {reward!r}. It must be a scalar.") from None


class EnvInstance:
    """One env in this process. It takes flat actions, and validates what the env returns.

    Attributes:
        env: The wrapped Gymnasium env.
    """

    def __init__(
        self, factory: EnvFactory, step_counter: StepCounter | None = None, *, use_masks: bool
    ) -> None:
        """Build the env.

        Args:
            factory: A factory from `create_env_factory`.
            step_counter: The counter to which the calls of the env's `step` are added, if any.
            use_masks: Whether to read the env's action masks.

        Raises:
            ConfigError: If one of the env's spaces is not supported.
        """
        self._factory = factory
        self._use_masks = use_masks
        self._step_counter = step_counter or StepCounter()
        self.env = self._create_env()
        self._info_statistics: dict[Any, InfoStatistics] = {}
        self._is_observation_validated = False
        self._is_vector_env = isinstance(self.env, SingleEnvView)
        try:
            self._flatten_observation = create_observation_flattener(self.env.observation_space)
            self._convert_action = create_action_converter(self.env.action_space)
            self._mask_reader = MaskReader(self.env, enabled=use_masks)
        except BaseException:
            self.close()
            raise

    def _create_env(self) -> gym.Env:
        env = self._factory()
        if isinstance(env, SingleEnvView):
            env.adapter.step_counter = self._step_counter
        return env

    def get_properties(self) -> EnvProperties:
        """Read the env's properties. This resets a vector env."""
        env = self.env
        spec = env.unwrapped.spec
        module_names = [type(layer).__module__ for layer in iter_wrapper_chain(env)]
        if isinstance(env.unwrapped, CompiledEnv):
            module_names += [function.__module__ for function in env.unwrapped.functions.values()]
        versions = get_module_versions(module_names)
        memory_info = psutil.Process().memory_info()

        kind: EnvKind = "gymnasium"
        fixed_num_envs = None
        tensor_device_type = None
        if isinstance(env, SingleEnvView):
            kind = "vector"
            fixed_num_envs = env.fixed_num_envs
            tensor_device_type = env.adapter.detect_tensor_device_type()
        elif _is_plain_compiled_env(env):
            kind = "compiled"
        return EnvProperties(
            observation_space=env.observation_space,
            action_space=env.action_space,
            time_limit=get_time_limit(env),
            reward_threshold=spec.reward_threshold if spec else None,
            versions=versions,
            process_bytes=memory_info.rss - getattr(memory_info, "shared", 0),
            kind=kind,
            fixed_num_envs=fixed_num_envs,
            tensor_device_type=tensor_device_type,
        )

    def reset(self, seed: int, *, allow_autoreset: bool = False) -> ResetResult:
        """Start an episode.

        Args:
            seed: The episode's seed.
            allow_autoreset: If True, a vector env ignores `seed` and continues with the episode
                that it starts by itself, as it does in training.

        Returns:
            The observation and the flat action mask.

        Raises:
            ConfigError: If the env has Gym's old API, or its first observation has the wrong size.
        """
        self._info_statistics = {}
        is_autoreset = allow_autoreset and self._is_vector_env
        try:
            result: Any = self.env.reset(seed=None if is_autoreset else seed)
        except TypeError as error:
            if "reset() got an unexpected keyword argument" in str(error):
                symptom = "has a `reset` that does not take `seed` and `options`"
                raise _create_legacy_api_error(symptom) from None
            raise
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _create_legacy_api_error("returns only an observation from `reset`")
        observation, info = result
        if not self._is_observation_validated:
            self._validate_observation(observation)
            self._is_observation_validated = True
        return observation, self._mask_reader.read_reset_mask(observation, info)

    def _validate_observation(self, observation: Any) -> None:
        space = self.env.observation_space
        if self._flatten_observation(observation).shape != (gym.spaces.flatdim(space),):
            raise ConfigError(
                f"the env returned an observation of shape {np.shape(observation)}, which does not "
                f"match its observation_space {space}. Correct the observation or the space."
            )

    def step(self, action: np.ndarray) -> StepResult:
        """Take one step.

        Args:
            action: A flat action in env units, of shape `[action_size]`.

        Returns:
            `(observation, mask, reward, terminated, episode_info)`. `episode_info` is None unless
            the episode has terminated or was truncated.

        Raises:
            ConfigError: If the env has Gym's old API, or its reward is not a scalar.
        """
        if not self._is_vector_env:  # A vector env's adapter counts the steps of all sub-envs.
            self._step_counter.count += 1
        try:
            observation, reward, terminated, truncated, info = self.env.step(
                self._convert_action(action)
            )
        except ValueError as error:
            if "unpack (expected 5, got 4)" in str(error):
                raise _create_legacy_api_error("returns four values from `step`") from None
            raise
        try:
            reward = float(reward)
        except TypeError:
            reward = _convert_array_reward(reward)
        if info and not self._is_vector_env:  # A vector env's adapter has reduced its infos.
            add_step_info(self._info_statistics, info)
        if terminated or truncated:
            episode_info = extract_episode_info(info, self._info_statistics)
            # No action follows, so the mask is not read. It may well allow nothing.
            return observation, None, reward, bool(terminated), episode_info
        return observation, self._mask_reader.read_step_mask(observation, info), reward, False, None

    def apply_updates(self, entries: Sequence[str]) -> None:
        """Apply entries of a log of env updates. See `apply_env_updates`."""
        env = self.env
        apply_env_updates(env.adapter.env if isinstance(env, SingleEnvView) else env, entries)

    def recreate_env(self) -> None:
        """Close the env, and build a new one in its place."""
        self.env.close()
        self.env = self._create_env()
        self._mask_reader = MaskReader(self.env, enabled=self._use_masks)

    def close(self) -> None:
        """Close the env."""
        self.env.close()


class IsolatedEnvInstance:
    """An `EnvInstance` in a worker process, for a simulator that allows one instance per process.

    Attributes:
        worker: The process that holds the instance.
    """

    def __init__(
        self, factory: EnvFactory, step_counter: StepCounter | None = None, *, use_masks: bool
    ) -> None:
        """Start the worker process. The arguments are those of `EnvInstance`."""
        create_instance = partial(EnvInstance, factory, use_masks=use_masks)
        self.worker = CountingWorker(create_instance, step_counter or StepCounter())

    def get_properties(self) -> EnvProperties:
        """Call `EnvInstance.get_properties` in the worker."""
        return self.worker.call_method("get_properties")

    def reset(self, seed: int, *, allow_autoreset: bool = False) -> ResetResult:
        """Call `EnvInstance.reset` in the worker."""
        return self.worker.call_method("reset", seed, allow_autoreset=allow_autoreset)

    def step_async(self, action: np.ndarray) -> None:
        """Start a step without waiting, so that several instances can step in parallel.

        The caller must then call `step` with the same action to receive the result.
        """
        self.worker.send_request("step", action)

    def step(self, action: np.ndarray) -> StepResult:
        """Call `EnvInstance.step` in the worker, or wait for the step that `step_async` started."""
        if self.worker.is_busy:
            return self.worker.receive_reply()
        return self.worker.call_method("step", action)

    def apply_updates(self, entries: Sequence[str]) -> None:
        """Call `EnvInstance.apply_updates` in the worker."""
        self.worker.call_method("apply_updates", entries)

    def recreate_env(self) -> None:
        """Call `EnvInstance.recreate_env` in the worker."""
        self.worker.call_method("recreate_env")

    def close(self) -> None:
        """Close the env, and end the worker process."""
        self.worker.close()


AnyEnvInstance = EnvInstance | IsolatedEnvInstance
