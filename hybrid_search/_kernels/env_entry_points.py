"""Wraps the user's `reset`, `step` and `observe` in two entry points with fixed signatures.

The rollout kernels call the entry points by address, so a new env compiles only its own functions
and no kernel. Every argument of an entry point is an integer:

- `reset_env(seed, is_new_episode, env_state_address, observation_address)` starts an episode and
  writes its first observation. If `is_new_episode` is 0, it only writes the current observation.
- `step_envs(env_count, env_states_address, actions_address, observations_address,
  results_address)` steps `env_count` envs, whose data lie in consecutive rows of each array.

An env state is a float64 row as `EnvStateLayout` describes. Actions are flat float64 rows,
observations are flat float32 rows, and a result is a row of `RESULT_SIZE` float64 values.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numba
import numpy as np
from numba import carray, types
from numba.core import cgutils

from hybrid_search._kernels.constants import FLOAT32_BYTES, FLOAT64_BYTES
from hybrid_search._kernels.jit import intrinsic
from hybrid_search._kernels.pcg64 import RNG_WORD_COUNT, get_rng, seed_rng, to_pointer

AVAILABLE_ARGUMENTS = {
    "reset": ("state", "random", "seed"),
    "step": ("state", "action", "random"),
    "observe": ("state", "observation"),
}
"""For the role of each user function, the parameters that the function may declare."""
_MAX_ARGUMENT_COUNT = 3

RESET_ARGUMENT_TYPES = (types.intp,) * 4
STEP_ARGUMENT_TYPES = (types.intp,) * 5

# The columns of a step's result.
RESULT_REWARD = 0
RESULT_TERMINATED = 1
RESULT_SIZE = 2


class ArraySpec(NamedTuple):
    """The shape and dtype in which the user's functions see a value of a Gymnasium space."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_scalar: bool
    """True for a `Discrete` space, whose value is passed as an integer rather than an array."""

    @classmethod
    def from_space(cls, space: gym.Space) -> Self:
        """Describe a `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary` space."""
        is_scalar = isinstance(space, gym.spaces.Discrete)
        dtype = np.dtype(np.int64 if is_scalar else space.dtype)
        return cls(space.shape or (1,), dtype, is_scalar)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def numba_type(self) -> Any:
        """The type of the corresponding argument of the user's function."""
        if self.is_scalar:
            return types.int64
        return types.Array(numba.from_dtype(self.dtype), len(self.shape), "C")


class EnvStateLayout(NamedTuple):
    """The offsets within the float64 row that holds one env.

    The row contains the user's `state` array, the generator's words if a function takes `random`,
    and buffers for the action and the observation in the dtypes of their spaces.
    """

    rng_offset: int
    action_offset: int
    observation_offset: int
    row_size: int

    @classmethod
    def from_sizes(
        cls, state_size: int, action_size: int, observation_size: int, *, has_rng: bool
    ) -> Self:
        """Lay out a row with one column for each element of the state, action and observation."""
        action_offset = state_size + RNG_WORD_COUNT if has_rng else state_size
        observation_offset = action_offset + action_size
        return cls(
            rng_offset=state_size,
            action_offset=action_offset,
            observation_offset=observation_offset,
            row_size=observation_offset + observation_size,
        )

    @property
    def state_size(self) -> int:
        """The length of the user's `state` array, which begins the row."""
        return self.rng_offset

    @property
    def has_rng(self) -> bool:
        """Whether the row contains a generator."""
        return self.action_offset > self.rng_offset

    @property
    def checkpoint_size(self) -> int:
        """The number of leading columns that determine the remainder of the episode."""
        return self.action_offset


def _emit_indirect_call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Call the Numba function at the address in the first argument, and propagate its exception."""
    function_address, *call_arguments = arguments
    argument_types = signature.args[1:]
    convention = context.call_conv
    function_type = convention.get_function_type(types.none, argument_types)
    callee = builder.inttoptr(function_address, function_type.as_pointer())
    status, _ = convention.call_function(
        builder, callee, types.none, argument_types, call_arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)


@intrinsic
def call_reset(
    typing_context: Any,
    function_address: Any,
    seed: Any,
    is_new_episode: Any,
    env_state_address: Any,
    observation_address: Any,
) -> Any:
    """Call the `reset_env` entry point at `function_address` from a kernel."""
    return types.void(types.intp, *RESET_ARGUMENT_TYPES), _emit_indirect_call


@intrinsic
def call_step(
    typing_context: Any,
    function_address: Any,
    env_count: Any,
    env_states_address: Any,
    actions_address: Any,
    observations_address: Any,
    results_address: Any,
) -> Any:
    """Call the `step_envs` entry point at `function_address` from a kernel."""
    return types.void(types.intp, *STEP_ARGUMENT_TYPES), _emit_indirect_call


def _inline_into_caller(function: Callable) -> Callable:
    """Inline in Numba's IR, which leaves no symbol that could clash with another env's."""
    return numba.njit(inline="always")(function)


def bind_arguments(role: str, function: Callable, parameter_names: Sequence[str]) -> Callable:
    """Adapt a user function to receive all the arguments that are available to its role.

    Args:
        role: A key of `AVAILABLE_ARGUMENTS`.
        function: The user function's Numba dispatcher.
        parameter_names: The parameters that it declares, in its own order.

    Returns:
        A Numba function of one tuple, which holds the values of `AVAILABLE_ARGUMENTS[role]`.
    """
    indices = [AVAILABLE_ARGUMENTS[role].index(name) for name in parameter_names]
    argument_count = len(indices)
    # Numba can index a tuple of mixed types only with constants, so the adapter always selects the
    # maximum number of arguments and then drops the padding.
    padding = [0] * (_MAX_ARGUMENT_COUNT - argument_count)
    first_index, second_index, third_index = indices + padding

    @_inline_into_caller
    def call_function(arguments: tuple) -> Any:
        selected = (arguments[first_index], arguments[second_index], arguments[third_index])
        return function(*selected[:argument_count])

    return call_function


def create_entry_points(
    functions: Mapping[str, Callable],
    layout: EnvStateLayout,
    observation_spec: ArraySpec,
    action_spec: ArraySpec,
    subtracted_values: np.ndarray | None,
) -> tuple[Callable, Callable]:
    """Create an env's two entry points, as Python functions for Numba to compile.

    All sizes are closure constants, which lets LLVM remove most bounds checks in the user's code.

    Args:
        functions: The result of `bind_arguments` for each role.
        layout: The layout of an env state.
        observation_spec: The observation as `observe` sees it.
        action_spec: The action as `step` sees it.
        subtracted_values: What to subtract from a flat observation before it is rounded to float32.

    Returns:
        `reset_env` and `step_envs`, as this module's docstring describes them.
    """
    reset = functions["reset"]
    step = functions["step"]
    observe = functions["observe"]
    observation_shape = observation_spec.shape
    observation_dtype = observation_spec.dtype
    observation_size = observation_spec.size
    action_shape = action_spec.shape
    action_dtype = action_spec.dtype
    action_size = action_spec.size
    is_integer_action = action_dtype.kind != "f"
    state_size = layout.state_size
    has_rng = layout.has_rng
    rng_byte_offset = FLOAT64_BYTES * layout.rng_offset
    action_byte_offset = FLOAT64_BYTES * layout.action_offset
    observation_byte_offset = FLOAT64_BYTES * layout.observation_offset
    row_bytes = FLOAT64_BYTES * layout.row_size

    def load_scalar_action(address: int) -> Any:
        return carray(to_pointer(address), 1, action_dtype)[0]

    def load_array_action(address: int) -> Any:
        return carray(to_pointer(address), action_shape, action_dtype)

    load_action = _inline_into_caller(
        load_scalar_action if action_spec.is_scalar else load_array_action
    )

    has_subtracted_values = subtracted_values is not None
    subtrahend = np.zeros(0) if subtracted_values is None else subtracted_values.astype(np.float64)

    @_inline_into_caller
    def write_observation(env_state_address: int, observation_address: int) -> None:
        state = carray(to_pointer(env_state_address), state_size, np.float64)
        buffer_pointer = to_pointer(env_state_address + observation_byte_offset)
        buffer = carray(buffer_pointer, observation_size, observation_dtype)
        for index in range(observation_size):
            buffer[index] = 0
        observe((state, carray(buffer_pointer, observation_shape, observation_dtype)))
        observation = carray(to_pointer(observation_address), observation_size, np.float32)
        for index in range(observation_size):
            if has_subtracted_values:
                observation[index] = buffer[index] - subtrahend[index]
            else:
                observation[index] = buffer[index]

    def reset_env(
        seed: int, is_new_episode: int, env_state_address: int, observation_address: int
    ) -> None:
        if is_new_episode:
            state = carray(to_pointer(env_state_address), state_size, np.float64)
            for index in range(state_size):
                state[index] = 0
            if has_rng:
                seed_rng(env_state_address + rng_byte_offset, seed)
            reset((state, get_rng(env_state_address + rng_byte_offset), seed))
        write_observation(env_state_address, observation_address)

    def step_envs(
        env_count: int,
        env_states_address: int,
        actions_address: int,
        observations_address: int,
        results_address: int,
    ) -> None:
        for env_index in range(env_count):
            env_state_address = env_states_address + row_bytes * env_index
            action_address = actions_address + FLOAT64_BYTES * action_size * env_index
            action = carray(to_pointer(action_address), action_size, np.float64)
            buffer_address = env_state_address + action_byte_offset
            buffer = carray(to_pointer(buffer_address), action_size, action_dtype)
            for index in range(action_size):
                buffer[index] = np.rint(action[index]) if is_integer_action else action[index]

            state = carray(to_pointer(env_state_address), state_size, np.float64)
            rng = get_rng(env_state_address + rng_byte_offset)
            reward, terminated = step((state, load_action(buffer_address), rng))

            result_address = results_address + FLOAT64_BYTES * RESULT_SIZE * env_index
            result = carray(to_pointer(result_address), RESULT_SIZE, np.float64)
            result[RESULT_REWARD] = reward
            result[RESULT_TERMINATED] = terminated
            observation_bytes = FLOAT32_BYTES * observation_size * env_index
            write_observation(env_state_address, observations_address + observation_bytes)

    return reset_env, step_envs
