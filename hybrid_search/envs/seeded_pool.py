"""A Gymnasium vector env around any EnvPool env, with a `reset` that accepts seeds."""

import warnings
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from hybrid_search._utils.imports import import_extra
from hybrid_search.errors import ConfigError

_RESERVED_KWARGS = {"seed", "batch_size", "max_num_players"}
# `envpool.make` accepts these, although they are not fields of an env's config.
_EXTRA_KWARGS = {"render_mode", "from_pixels"}
_INTERNAL_INFO_KEYS = ("env_id", "elapsed_step", "players")
# EnvPool's `max_episode_steps` for an env without a time limit.
_NO_TIME_LIMIT = 2**31 - 1


def import_envpool(env_id: str) -> ModuleType:
    """Import EnvPool, and check that it provides `env_id`.

    Raises:
        ConfigError: If EnvPool is not installed or does not have the env.
    """
    with warnings.catch_warnings(action="ignore"):
        feature = "env.backend=envpool (unlike env.backend=gymnasium)"
        envpool = import_extra("envpool", "envpool", feature)
    if env_id not in envpool.list_all_envs():
        raise ConfigError(f"env.backend=envpool does not have {env_id}. Use env.backend=gymnasium.")
    return envpool


class SeededEnvPool(VectorEnv):
    """An EnvPool env that builds a new pool at each `reset`, the only time EnvPool takes seeds.

    Attributes:
        thread_count: The maximum number of threads of later pools, unless the argument
            `num_threads` is given.
    """

    def __init__(self, env_id: str, num_envs: int = 1, **kwargs: Any) -> None:
        """Read the env's spaces and time limit. No pool is built before the first `reset`.

        Args:
            env_id: An EnvPool id.
            num_envs: The number of parallel envs.
            **kwargs: EnvPool's arguments for this env.

        Raises:
            ConfigError: If EnvPool lacks the env, or an argument has an unknown name or wrong type.
        """
        self._envpool = import_envpool(env_id)
        self._env_id = env_id
        self._kwargs = kwargs
        self._pool: Any = None
        self.thread_count = 1
        self._validate_kwarg_names()
        with warnings.catch_warnings(action="ignore"):  # EnvPool warns about its spaces' precision.
            try:
                pool_spec = self._envpool.make_spec(env_id, **kwargs)
            except TypeError:
                raise ConfigError(
                    f"a value in env.kwargs={kwargs} has the wrong type for EnvPool's {env_id}."
                ) from None
            self.single_observation_space = pool_spec.gymnasium_observation_space
            self.single_action_space = pool_spec.gymnasium_action_space
        self.num_envs = num_envs
        self.render_mode = kwargs.get("render_mode")
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}
        time_limit = pool_spec.config.max_episode_steps
        self.spec = gym.envs.registration.EnvSpec(
            "EnvPool", max_episode_steps=time_limit if time_limit < _NO_TIME_LIMIT else None
        )

    def _validate_kwarg_names(self) -> None:
        config_fields = self._envpool.make_spec(self._env_id).config._fields
        accepted_names = (set(config_fields) | _EXTRA_KWARGS) - _RESERVED_KWARGS
        unknown_names = self._kwargs.keys() - accepted_names
        if unknown_names:
            raise ConfigError(
                f"EnvPool's {self._env_id} does not take env.kwargs.{min(unknown_names)}. It takes "
                f"{', '.join(sorted(accepted_names))}. For Gymnasium's arguments, use "
                "env.backend=gymnasium."
            )

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """Build and reset a new pool. `seed` is an integer, or a list with one for each env."""
        self._pool = None  # A pool's threads end when its last reference is dropped.
        kwargs = {"num_threads": min(self.thread_count, self.num_envs)} | self._kwargs
        with warnings.catch_warnings(action="ignore"):
            self._pool = self._envpool.make_gymnasium(
                self._env_id, num_envs=self.num_envs, seed=seed, **kwargs
            )
            return self._pool.reset()

    def step(self, actions: Any) -> Any:
        """Step all envs, and remove EnvPool's internal keys from `info`."""
        observations, rewards, terminated, truncated, info = self._pool.step(actions)
        env_info = {key: info[key] for key in info if key not in _INTERNAL_INFO_KEYS}
        return observations, rewards, terminated, truncated, env_info

    def render(self) -> Any:
        """Return the frames that the pool renders."""
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        """Release the pool, which ends its threads."""
        self._pool = None
