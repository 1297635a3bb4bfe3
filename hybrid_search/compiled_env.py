"""A Gymnasium env made of functions that Numba compiles."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hybrid_search.errors import ConfigError

if TYPE_CHECKING:
    from hybrid_search._kernels.dynamics import EnvDynamics, EnvInstance

_SEED_LIMIT = 2**63
"""Kernels take a seed as a signed 64-bit integer."""
_SUPPORTED_ACTION_SPACES = (spaces.Discrete, spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)


class CompiledEnv(gym.Env):
    """An env whose functions run in one compiled loop with the policy.

    The state of an episode is `state`, a float64 array that starts as zeros. Each function
    declares, by name, only the parameters that it needs. `random` behaves as
    `numpy.random.default_rng(seed)`. Closures and globals are read once, as constants.

    Attributes:
        functions: The functions by role: "reset", "step" and, if there is one, "observe".
    """

    def __init__(
        self,
        reset: Callable,
        step: Callable,
        observe: Callable | None = None,
        *,
        state_size: int,
        observation_space: spaces.Box,
        action_space: spaces.Space,
    ) -> None:
        """Define the env. Its functions are compiled at their first use.

        Args:
            reset: `reset(state, random, seed)` sets the initial state.
            step: `step(state, action, random)` updates the state in place, and returns
                `(reward, terminated)`.
            observe: `observe(state, observation)` fills in an array of zeros. By default the
                observation is the leading elements of the state.
            state_size: The length of `state`.
            observation_space: A `Box`.
            action_space: A `Discrete`, `Box`, `MultiDiscrete` or `MultiBinary`.

        Raises:
            ConfigError: If a space is not supported, or `state_size` is too small.
        """
        if not (
            isinstance(observation_space, spaces.Box)
            and isinstance(action_space, _SUPPORTED_ACTION_SPACES)
        ):
            raise ConfigError(
                f"a compiled env has observation_space={observation_space} and "
                f"action_space={action_space}. The observation space must be a Box, and the action "
                "space a Discrete, Box, MultiDiscrete or MultiBinary."
            )
        min_state_size = 1 if observe else math.prod(observation_space.shape)
        if not isinstance(state_size, int | np.integer) or state_size < min_state_size:
            message = f"state_size={state_size!r} must be an integer of at least {min_state_size}"
            if not observe:
                message += ": without `observe`, the state contains the observation"
            raise ConfigError(f"{message}.")
        self.observation_space = observation_space
        self.action_space = action_space
        self.functions = {"reset": reset, "step": step}
        if observe:
            self.functions["observe"] = observe
        self._state_size = int(state_size)

    def compile_dynamics(self, observation_offset: np.ndarray | None = None) -> EnvDynamics:
        """Return the env's machine code, which the rollout kernels call.

        Args:
            observation_offset: What to subtract from a flat observation before it is rounded to
                float32.
        """
        from hybrid_search._kernels.dynamics import compile_dynamics  # Numba is slow to import.

        return compile_dynamics(
            self.functions,
            self._state_size,
            self.observation_space,
            self.action_space,
            observation_offset,
        )

    @cached_property
    def dynamics(self) -> EnvDynamics:
        """The env's machine code, without an observation offset."""
        return self.compile_dynamics()

    @cached_property
    def _instance(self) -> EnvInstance:
        from hybrid_search._kernels.dynamics import EnvInstance

        return EnvInstance(self.dynamics, self.observation_space, self.action_space)

    @property
    def state(self) -> np.ndarray:
        """A view of the current episode's `state` array."""
        return self._instance.env_state[: self._state_size]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """Start an episode.

        Args:
            seed: The episode's seed. If it is None or at least 2⁶³, one is drawn from `np_random`.
            options: Ignored.

        Returns:
            The first observation, and an empty `info`.

        Raises:
            EnvError: If the `reset` or `observe` function raises an exception.
        """
        super().reset(seed=seed)
        if seed is None or seed >= _SEED_LIMIT:
            seed = int(self.np_random.integers(_SEED_LIMIT))
        return self._instance.reset(seed), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Apply an action.

        Args:
            action: A value of `action_space`.

        Returns:
            The observation, the reward, `terminated`, `truncated` (always False), and an empty
            `info`.

        Raises:
            EnvError: If the `step` or `observe` function raises an exception.
        """
        observation, reward, terminated = self._instance.step(action)
        return observation, reward, terminated, False, {}

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the machine code and the buffers, which hold addresses."""
        attributes = dict(vars(self))
        attributes.pop("dynamics", None)
        instance = attributes.pop("_instance", None)
        attributes["_env_state"] = None if instance is None else instance.env_state
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Restore the attributes, and copy the episode's state into new buffers."""
        env_state = attributes.pop("_env_state")
        vars(self).update(attributes)
        if env_state is not None:
            self._instance.env_state[:] = env_state
