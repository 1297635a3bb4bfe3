"""A trained policy that runs without an env, a config or, unless it has a user's module, torch."""

import logging
import math
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from hybrid_search.envs.actions import ActionLayout, ActionTransform, create_action_converter
from hybrid_search.envs.masks import MaskConverter
from hybrid_search.envs.observation_masks import MASK_KEY, create_mask_extractor
from hybrid_search.envs.observations import (
    ObservationLayout,
    PolicyInput,
    create_observation_writer,
)
from hybrid_search.envs.pytree import get_leaf, iter_leaves, tree_unflatten
from hybrid_search.envs.spaces import deserialize_space, serialize_space
from hybrid_search.errors import ConfigError, CorruptFileError, DivergenceError, EnvError
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.module_spec import ModuleSpec
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.storage.files import read_safetensors, serialize_safetensors, write_atomically
from hybrid_search.storage.migrations import run_v2
from hybrid_search.storage.policy_env import PolicyEnv, select_env_config
from hybrid_search.storage.policy_location import PolicyLocation, locate_policy
from hybrid_search.storage.run_directory import RunDirectory

logger = logging.getLogger(__name__)

_REBUILD_REMEDY = "Delete summary.json and resume the run to write it again."


class _BatchBuffers:
    """The input buffers, output buffer and hidden states for batches of one size."""

    def __init__(self, policy: Policy, batch_size: int) -> None:
        architecture = policy.architecture
        self.batch_size = batch_size
        self.inputs = PolicyInput.create_empty(
            batch_size,
            architecture.observation,
            architecture.action.mask_size,
            architecture.gru_hidden_size,
        )
        self.write_observation = create_observation_writer(
            policy.observation_space,
            architecture.observation,
            policy.observation_offset,
            self.inputs,
        )
        self.cpu_policy = CpuPolicy(policy.policy_params, self.inputs)
        self.member_indices = np.zeros(batch_size, np.int64)
        self.env_actions = np.zeros((batch_size, architecture.action.size))
        self.is_mid_episode = False


class Policy:
    """A trained policy, which maps a raw observation to an action that is ready for `env.step`.

    Get one from `load_policy` or from `Result.policy`. It normalizes observations and scales
    actions itself. It runs on the CPU, and needs torch only if its network has a user's module.

    Attributes:
        observation_space: The observation space of the env, with its wrappers.
        action_space: The action space of the env, with its wrappers.

    Example:
        >>> policy = hybrid_search.load_policy("outputs/pendulum")
        >>> env = policy.create_env()
        >>> observation, info = env.reset()
        >>> observation, reward, terminated, truncated, info = env.step(policy(observation))
    """

    def __init__(
        self,
        *,
        observation_space: gym.Space,
        action_space: gym.Space,
        network: NetworkSettings,
        uses_masks: bool,
        module: ModuleSpec | None,
        parameters: np.ndarray,
        scaling: np.ndarray | None = None,
        observation_offset: np.ndarray | None = None,
        log_std: np.ndarray | None = None,
        env: PolicyEnv | None = None,
    ) -> None:
        """Create the policy from copies of its arrays.

        Args:
            observation_space: The env's observation space.
            action_space: The env's action space.
            network: The `network` group of the run's settings.
            uses_masks: Whether the policy was trained with action masks.
            module: The user-defined encoder, if the network has one.
            parameters: A `[1, P]` parameter vector. Only the actor's parameters are kept.
            scaling: The observations' mean and inverse standard deviation, `[2, stats_dim]`.
            observation_offset: What is subtracted from observations before they become float32.
            log_std: The log standard deviations of continuous actions, if they are learned, or the
                weights and biases of the layer that computes them.
            env: The description of the env, if it is known.
        """
        self.env = env
        self.observation_space = observation_space
        self.action_space = action_space
        self.network = network
        self.observation_offset = observation_offset
        self.log_std = log_std
        action_layout = ActionLayout.from_space(action_space, is_masked=uses_masks)
        self.architecture = Architecture.from_settings(
            network,
            ObservationLayout.from_settings(observation_space, network),
            action_layout,
            has_critic=False,
            has_std_layer=log_std is not None and log_std.size > action_layout.continuous_dim,
            module=module,
        )
        self.parameters = parameters[:, : self.architecture.actor_param_count].copy()
        self.scaling = None if scaling is None else scaling.copy()
        self.policy_params = PolicyParams.create(
            self.architecture,
            self.parameters if log_std is None else np.hstack([self.parameters, log_std]),
            ActionTransform.from_space(action_space).to_array(),
            self.scaling,
        )
        self._convert_action = create_action_converter(action_space)
        self._mask_converter = MaskConverter(action_space)
        self._extract_mask = create_mask_extractor(observation_space, action_space)
        self._rng = np.random.default_rng()
        self._buffers: _BatchBuffers | None = None
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the buffers, so that a copy has its own and starts with zero hidden states."""
        return self.__dict__ | {"_buffers": None, "_lock": None, "_extract_mask": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())
        self._extract_mask = create_mask_extractor(self.observation_space, self.action_space)

    @property
    def env_settings(self) -> dict[str, Any] | None:
        """The `env` settings of the policy's run, with secrets unresolved.

        This is None for a policy of release 0.2.0 or earlier that is not in its run directory.
        """
        return self.env.settings if self.env else None

    @property
    def wrappers(self) -> list[dict[str, Any]]:
        """The wrappers that the policy needs around its env, innermost first.

        Each is a dict with the wrapper's `name` and `kwargs`. They are those of `env.wrappers` and
        `env.eval_wrappers`.
        """
        return self.env.wrappers if self.env else []

    def create_env(self, factory: Callable[[], Any] | None = None, **kwargs: Any) -> gym.Env:
        """Create the env in which the policy was evaluated, with its wrappers and time limit.

        This imports the modules that `env_settings` names, so call it only on a trusted policy.
        If the policy was loaded from its run directory, the env's modules and relative paths are
        resolved against the directory from which the run was started.

        Args:
            factory: The function that was passed to `train` as `env`, if one was. The recorded
                wrappers are applied around the env that it returns.
            **kwargs: More arguments for the env's constructor, such as `render_mode="human"`.

        Returns:
            A new Gymnasium env, which the caller must close.

        Raises:
            HybridSearchError: If the env's settings are unknown, or the env cannot be created.
        """
        if self.env is None:
            raise ConfigError(
                "this policy file does not record its env. Load it from its run directory, whose "
                "config.yaml does."
            )
        return self.env.create_env(factory, kwargs)

    def reset(self, where: Any = None, seed: int | None = None) -> None:
        """Zero the hidden state of a recurrent policy, at the start of an episode.

        Args:
            where: The rows of the batch to reset, as indices or a boolean mask. None resets all.
            seed: A new seed for stochastic actions.
        """
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        if not self._buffers:
            return
        if where is None:
            self._buffers.inputs.hidden_state[:] = 0
            self._buffers.is_mid_episode = False
        else:
            self._buffers.inputs.hidden_state[where] = 0

    def __call__(self, observation: Any, mask: Any = None, stochastic: bool = False) -> Any:  # noqa: FBT001, FBT002
        """Return the action for one observation.

        Args:
            observation: An observation as the env returns it.
            mask: The action mask, if the policy was trained with masks and the observation does
                not contain one.
            stochastic: Whether to sample the action, as opposed to taking the most likely one.

        Returns:
            An element of `action_space`.

        Raises:
            ValueError: If the observation or the mask does not fit the policy.
        """
        with self._lock:
            return self._compute_actions([observation], [mask], stochastic=stochastic)[0]

    def batch(self, observations: Any, masks: Any = None, stochastic: bool = False) -> Any:  # noqa: FBT001, FBT002
        """Return the actions for several observations, batched as Gymnasium's vector envs expect.

        A recurrent policy keeps one hidden state per row.

        Args:
            observations: A list of observations, or a batch as a vector env returns it.
            masks: One action mask per observation, where `__call__` would need one.
            stochastic: Whether to sample the actions, as opposed to taking the most likely ones.

        Returns:
            One action per observation, with a leading batch axis on each part of the action.

        Raises:
            ValueError: If an observation or a mask does not fit the policy.
        """
        if not isinstance(observations, list):
            observations = self._unbatch_observations(observations)
        if masks is None:
            masks = [None] * len(observations)
        with self._lock:
            actions = self._compute_actions(observations, masks, stochastic=stochastic)
        action_batch: Any = create_empty_array(self.action_space, len(actions))
        return concatenate(self.action_space, actions, action_batch) if actions else action_batch

    def _unbatch_observations(self, batch: Any) -> list[Any]:
        """Split a vector env's batch into a list of observations."""
        space = self.observation_space
        paths = [path for path, _ in iter_leaves(space)]
        leaf_batches = [get_leaf(batch, path) for path in paths]
        return [
            tree_unflatten(space, dict(zip(paths, leaves, strict=True)))
            for leaves in zip(*leaf_batches, strict=True)
        ]

    def _get_buffers(self, batch_size: int) -> _BatchBuffers:
        """Return the buffers for `batch_size` rows, replacing those of another size."""
        buffers = self._buffers
        if buffers and buffers.batch_size == batch_size:
            return buffers
        if buffers and buffers.is_mid_episode and self.architecture.gru_hidden_size:
            raise ValueError(
                f"the policy holds the hidden states of {buffers.batch_size} episode(s), and was "
                f"given {batch_size} observation(s). Call reset() first."
            )
        self._buffers = _BatchBuffers(self, batch_size)
        return self._buffers

    def _write_input(self, buffers: _BatchBuffers, row: int, observation: Any, mask: Any) -> None:
        """Validate one observation and its mask, and write them to a row of the input buffers."""
        space = self.observation_space
        action_layout = self.architecture.action
        if isinstance(space, gym.spaces.Box) and np.size(observation) != math.prod(space.shape):
            raise ValueError(
                f"expected one observation from {space}, got shape {np.shape(observation)}. "
                "For several, use policy.batch."
            )
        buffers.write_observation(row, observation)
        if not action_layout.is_masked:
            if mask is not None:
                raise ValueError("this policy was trained without action masks, and takes none.")
            return
        if mask is None and self._extract_mask:
            mask = self._extract_mask(observation)
        if mask is None:
            raise ValueError(
                "this policy was trained with action masks. Pass the env's, as "
                f"mask=info[{MASK_KEY!r}] or mask=env.get_wrapper_attr('action_masks')()."
            )
        buffers.inputs.masks[row] = self._mask_converter.convert_mask(mask)

    def _run_forward_pass(self, buffers: _BatchBuffers, *, stochastic: bool) -> None:
        """Compute `buffers.env_actions` from `buffers.inputs`."""
        cpu_policy = buffers.cpu_policy
        if not stochastic:
            cpu_policy.act_deterministic(
                buffers.member_indices,
                cpu_policy.env_indices,
                cpu_policy.empty_moments,
                buffers.env_actions,
            )
            return
        action_layout = self.architecture.action
        noise = sample_exploration_noise(action_layout, (buffers.batch_size, 1), self._rng)
        dist_params = np.empty_like(noise)
        actions = np.empty((buffers.batch_size, 1, action_layout.size), np.float32)
        cpu_policy.sample_actions(
            buffers.member_indices, 0, noise, dist_params, actions, buffers.env_actions
        )

    def _compute_actions(
        self, observations: list[Any], masks: Any, *, stochastic: bool
    ) -> list[Any]:
        """Return one action per observation, in the type of the action space."""
        buffers = self._get_buffers(len(observations))
        if stochastic and self.architecture.action.continuous_dim and self.log_std is None:
            raise ValueError(
                "stochastic=True needs the actions' standard deviations, and this policy has none, "
                "because ES or release 0.1.0 trained it."
            )
        try:
            for row, (observation, mask) in enumerate(zip(observations, masks, strict=True)):
                self._write_input(buffers, row, observation, mask)
            buffers.is_mid_episode = True
            self._run_forward_pass(buffers, stochastic=stochastic)
        except (ConfigError, EnvError) as error:
            raise ValueError(str(error)) from None
        except DivergenceError:
            raise ValueError("the observation is not finite, or far too large.") from None
        return [self._convert_action(flat_action) for flat_action in buffers.env_actions]

    def is_equivalent_to(self, other: Policy) -> bool:
        """Return whether a policy of the same network has the same weights and input scaling."""
        return all(
            np.array_equal(getattr(self, name), getattr(other, name))
            for name in ("parameters", "scaling", "observation_offset")
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to the safetensors file `path`, which `load_policy` can load."""
        optional_arrays = {
            "parameters": self.parameters,
            "scaling": self.scaling,
            "origin": self.observation_offset,
            "log_std": self.log_std,
        }
        arrays = {name: array for name, array in optional_arrays.items() if array is not None}
        module_metadata = None
        if self.architecture.module:
            module_arrays, module_metadata = self.architecture.module.to_stored()
            arrays |= module_arrays
        values = {
            "observation_space": serialize_space(self.observation_space),
            "action_space": serialize_space(self.action_space),
            "network": self.network.model_dump(),
            "masked": self.architecture.action.is_masked,
            "module": module_metadata,
            "env_config": self.env.config if self.env else None,
        }
        write_atomically(Path(path), serialize_safetensors(arrays, values))


def read_policy_file(
    path: str | os.PathLike[str], *, best: bool = True
) -> tuple[dict[str, np.ndarray], Mapping[str, Any]]:
    """Return the arrays and the JSON values of the policy file that `locate_policy` finds.

    Raises:
        ConfigError: If that file does not exist.
    """
    location = locate_policy(path, best=best)
    if not location.path.is_file():
        raise ConfigError(
            f"{location.directory.path} holds no {location.path.name}. Give the directory of a run "
            "that has finished or saved a checkpoint."
        )
    arrays, stored_values = read_safetensors(location.path, _REBUILD_REMEDY)
    return arrays, run_v2.migrate_policy_values(stored_values)


def load_policy(
    folder: str | os.PathLike[str],
    best: bool = True,  # noqa: FBT001, FBT002
    network: type | None = None,
) -> Policy:
    """Load the best policy of a run.

    A finished run's best policy is the better one on the final episodes: its last policy, or the
    one with the highest evaluation return during training. An unfinished run's is the one with the
    highest evaluation return up to its latest checkpoint.

    If the policy needs wrappers around its env, a warning names them. The env is not imported until
    `Policy.create_env` is called.

    Args:
        folder: A run directory, or the path of a policy file such as `DIR/policy.safetensors`.
        best: Pass False to load a directory's last policy instead. It has no effect on a file.
        network: The run's `torch.nn.Module` class, if it cannot be imported by its stored name.

    Returns:
        The policy.

    Raises:
        HybridSearchError: If the policy file is missing or corrupt.
    """
    policy = read_policy(locate_policy(folder, best=best), network)
    wrapper_notice = policy.env.format_wrapper_notice() if policy.env else None
    if wrapper_notice:
        logger.warning(wrapper_notice)
    return policy


def _read_policy_env(values: Mapping[str, Any], run_directory: RunDirectory) -> PolicyEnv | None:
    """Return the env that a policy file's `values` record, or else the env of its run."""
    env_config = values.get("env_config")
    if not env_config:
        with suppress(ConfigError, CorruptFileError):
            env_config = select_env_config(run_directory.read_config())
    if not env_config:
        return None
    return PolicyEnv(env_config, RunDirectory(run_directory.path.absolute()))


def read_policy(location: PolicyLocation, network: type | None = None) -> Policy:
    """Load the policy at `location` as `load_policy` does, but without its warning."""
    arrays, values = read_policy_file(location.path)
    observation_space = deserialize_space(values["observation_space"])
    network_settings = NetworkSettings(**values["network"])
    module = None
    if values["module"]:
        module = ModuleSpec.from_stored(
            arrays, values["module"], observation_space, network_settings.kwargs, network
        )
    policy = Policy(
        observation_space=observation_space,
        action_space=deserialize_space(values["action_space"]),
        network=network_settings,
        uses_masks=values["masked"],
        module=module,
        parameters=arrays["parameters"],
        scaling=arrays.get("scaling"),
        observation_offset=arrays.get("origin"),
        log_std=arrays.get("log_std"),
        env=_read_policy_env(values, location.directory),
    )
    if module:
        # This instantiates the module, so that a changed class is reported before the first call.
        _BatchBuffers(policy, 1)
    return policy
