"""Compiles the functions of a `CompiledEnv`, and calls the result from Python."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numba
import numpy as np
from numba import types

from hybrid_search._kernels.cache import enable_cache, is_cached
from hybrid_search._kernels.diagnostics import compile_env_function, format_source_location
from hybrid_search._kernels.env_entry_points import (
    AVAILABLE_ARGUMENTS,
    RESET_ARGUMENT_TYPES,
    RESULT_SIZE,
    STEP_ARGUMENT_TYPES,
    ArraySpec,
    EnvStateLayout,
    bind_arguments,
    create_entry_points,
)
from hybrid_search._kernels.function_hash import FunctionFreezer
from hybrid_search._kernels.pcg64 import RNG_TYPE
from hybrid_search.errors import ConfigError, EnvError


@dataclass(frozen=True, kw_only=True)
class EnvDynamics:
    """The machine code of a compiled env. It holds no episode state, so threads can share it.

    Code outside this package uses only `layout` and `replay_episode`. The entry points take raw
    addresses, as `env_entry_points` describes.

    Attributes:
        layout: The layout of the float64 row that holds one env's state.
        reset_env: The reset entry point, callable from Python.
        step_envs: The step entry point, callable from Python.
        reset_address: The address of `reset_env`, for kernels.
        step_address: The address of `step_envs`, for kernels.
        source_locations: Where the user's functions are defined, for error messages.
        references: Keeps alive the machine code and the objects that it refers to by address.
    """

    layout: EnvStateLayout
    reset_env: Callable[[int, int, int, int], None]
    step_envs: Callable[[int, int, int, int, int], None]
    reset_address: int
    step_address: int
    source_locations: str
    references: tuple[object, ...]

    def create_env_error(self, error: Exception) -> EnvError:
        """Describe an exception that the machine code raised, which has no traceback."""
        return EnvError(
            f"the compiled env ({self.source_locations}) raised {type(error).__name__}: {error}. "
            "Call its functions from Python to see the line."
        )

    def replay_episode(
        self, env_state: np.ndarray, seed: int, actions: np.ndarray, observation: np.ndarray
    ) -> None:
        """Reset one env, and step it with a recorded sequence of actions.

        Args:
            env_state: A contiguous float64 `[layout.row_size]` array, which receives the state.
            seed: The episode's seed.
            actions: `[steps, action_size]` flat actions, in the units of the action space.
            observation: A contiguous float32 array, which receives the last flat observation.
        """
        env_state_address = env_state.ctypes.data
        observation_address = observation.ctypes.data
        result = np.zeros(RESULT_SIZE)
        self.reset_env(seed, 1, env_state_address, observation_address)
        for action in np.ascontiguousarray(actions, np.float64):
            self.step_envs(
                1, env_state_address, action.ctypes.data, observation_address, result.ctypes.data
            )


class EnvInstance:
    """The buffers of one compiled env that Python steps.

    It caches the addresses of its buffers, so it must not be copied or pickled.

    Attributes:
        env_state: The float64 row that `EnvDynamics.layout` describes.
    """

    def __init__(
        self, dynamics: EnvDynamics, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        """Allocate the buffers for `dynamics`, which must have been compiled for these spaces."""
        self._dynamics = dynamics
        self.env_state = np.zeros(dynamics.layout.row_size)
        self._action = np.zeros(action_space.shape or ())
        self._result = np.zeros(RESULT_SIZE)
        observation_size = gym.spaces.flatdim(observation_space)
        self._flat_observation = np.zeros(observation_size, np.float32)
        # Python returns the observation in the space's dtype, so it reads the env state's buffer.
        buffer = self.env_state[dynamics.layout.observation_offset :]
        typed_buffer = buffer.view(np.dtype(observation_space.dtype))
        self._observation = typed_buffer[:observation_size].reshape(observation_space.shape or ())

        self._env_state_address = self.env_state.ctypes.data
        self._action_address = self._action.ctypes.data
        self._observation_address = self._flat_observation.ctypes.data
        self._result_address = self._result.ctypes.data

    def reset(self, seed: int) -> np.ndarray:
        """Start the episode for `seed`, and return its first observation.

        Raises:
            EnvError: If the user's `reset` or `observe` raises.
        """
        try:
            self._dynamics.reset_env(seed, 1, self._env_state_address, self._observation_address)
        except Exception as error:
            raise self._dynamics.create_env_error(error) from None
        return self._observation.copy()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool]:
        """Apply `action`, and return the observation, the reward and `terminated`.

        Raises:
            EnvError: If the user's `step` or `observe` raises.
        """
        self._action[...] = action
        try:
            self._dynamics.step_envs(
                1,
                self._env_state_address,
                self._action_address,
                self._observation_address,
                self._result_address,
            )
        except Exception as error:
            raise self._dynamics.create_env_error(error) from None
        reward, terminated = self._result.tolist()
        return self._observation.copy(), reward, bool(terminated)


_DYNAMICS_BY_HASH: dict[str, EnvDynamics] = {}


def compile_dynamics(
    functions: Mapping[str, Callable],
    state_size: int,
    observation_space: gym.Space,
    action_space: gym.Space,
    observation_offset: np.ndarray | None = None,
) -> EnvDynamics:
    """Compile an env's functions, or reuse a compilation from this process or from the disk cache.

    Args:
        functions: The user's functions under the keys "reset", "step" and, optionally, "observe".
        state_size: The length of their `state` array.
        observation_space: A `Box`.
        action_space: A `Discrete`, `Box`, `MultiDiscrete` or `MultiBinary`.
        observation_offset: What the entry points subtract from a flat observation before they round
            it to float32.

    Returns:
        The compiled env.

    Raises:
        ConfigError: If a function has an unknown parameter, cannot be compiled, or returns the
            wrong type.
    """
    all_functions: dict[str, Callable] = {"observe": _observe_state, **functions}
    parameter_names = {
        role: _get_parameter_names(role, all_functions[role]) for role in AVAILABLE_ARGUMENTS
    }
    observation_spec = ArraySpec.from_space(observation_space)
    action_spec = ArraySpec.from_space(action_space)

    freezer = FunctionFreezer()
    frozen_functions = {
        role: freezer.freeze_function(all_functions[role]) for role in AVAILABLE_ARGUMENTS
    }
    freezer.update_hash(state_size, observation_spec, action_spec)
    freezer.update_hash(None if observation_offset is None else observation_offset.tolist())
    content_hash = freezer.finalize_hash()
    if content_hash in _DYNAMICS_BY_HASH:
        return _DYNAMICS_BY_HASH[content_hash]

    has_rng = any("random" in names for names in parameter_names.values())
    layout = EnvStateLayout.from_sizes(
        state_size, action_spec.size, observation_spec.size, has_rng=has_rng
    )
    bound_functions = {
        role: bind_arguments(role, function, parameter_names[role])
        for role, function in frozen_functions.items()
    }
    reset_env, step_envs = create_entry_points(
        bound_functions, layout, observation_spec, action_spec, observation_offset
    )
    is_cacheable = not freezer.unhashable_values
    reset_dispatcher = _create_dispatcher(reset_env, content_hash, is_cacheable=is_cacheable)
    step_dispatcher = _create_dispatcher(step_envs, content_hash, is_cacheable=is_cacheable)

    if not (is_cached(reset_dispatcher) and is_cached(step_dispatcher)):
        # Compiling each user function on its own first attributes an error to the user's line.
        types_by_name = _get_argument_types(observation_spec, action_spec)
        for role, function in frozen_functions.items():
            argument_types = tuple(types_by_name[name] for name in parameter_names[role])
            compile_env_function(role, function, argument_types, freezer.source_files)

    compiled_reset = reset_dispatcher.compile(RESET_ARGUMENT_TYPES)
    compiled_step = step_dispatcher.compile(STEP_ARGUMENT_TYPES)
    source_locations = [
        f"{role} at {format_source_location(frozen_functions[role].py_func)}" for role in functions
    ]
    dynamics = EnvDynamics(
        layout=layout,
        reset_env=compiled_reset,
        step_envs=compiled_step,
        reset_address=_get_function_address(reset_dispatcher, RESET_ARGUMENT_TYPES),
        step_address=_get_function_address(step_dispatcher, STEP_ARGUMENT_TYPES),
        source_locations=", ".join(source_locations),
        references=(freezer, reset_dispatcher, step_dispatcher),
    )
    _DYNAMICS_BY_HASH[content_hash] = dynamics
    return dynamics


def _observe_state(state: np.ndarray, observation: np.ndarray) -> None:
    """Copy the leading elements of `state` to `observation`. This is the default `observe`."""
    for index in range(observation.size):
        observation.flat[index] = state[index]


def _get_parameter_names(role: str, function: Any) -> list[str]:
    """Return the parameters of a user function, after checking that its role provides them."""
    function = getattr(function, "py_func", function)
    if not inspect.isfunction(function):
        raise ConfigError(f"a compiled env's {role} must be a plain function, not {function!r}.")
    available_names = AVAILABLE_ARGUMENTS[role]
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        if name not in available_names or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise ConfigError(
                f"{format_source_location(function)}: {role} has the parameter `{parameter}`, but "
                f"only {', '.join(available_names)} are available. Read other values from its "
                "closure or globals."
            )
    return list(parameters)


def _get_argument_types(observation_spec: ArraySpec, action_spec: ArraySpec) -> dict[str, Any]:
    """Return the Numba type of each argument that a user function may declare."""
    return {
        "state": types.float64[::1],
        "random": RNG_TYPE,
        "seed": types.intp,
        "action": action_spec.numba_type,
        "observation": observation_spec.numba_type,
    }


def _create_dispatcher(entry_point: Callable, content_hash: str, *, is_cacheable: bool) -> Any:
    """Create the Numba dispatcher of an entry point, under a name that is unique to the env."""
    entry_point.__qualname__ = f"{content_hash}_{entry_point.__name__}"
    dispatcher = numba.njit(error_model="numpy")(entry_point)
    return enable_cache(dispatcher) if is_cacheable else dispatcher


def _get_function_address(dispatcher: Any, argument_types: tuple) -> int:
    compilation = dispatcher.overloads[argument_types]
    return compilation.library.get_pointer_to_function(compilation.fndesc.llvm_func_name)
