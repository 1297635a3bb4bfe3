"""The actor MLP's forward pass and action selection, for one observation at a time.

These kernels duplicate `networks/torch_network.py`, because one torch call costs more than a whole
step here. A parity test compares the two. Each row is computed independently, so a result never
depends on the other rows of its batch.
"""

import math
from typing import Any

import numpy as np
from numba import uintp

from hybrid_search._kernels.constants import (
    FLOAT32_BYTES,
    LINEAR,
    MAX_LOG_STD,
    MIN_LOG_STD,
    RELU,
    TANH,
)
from hybrid_search._kernels.jit import inline_function, kernel
from hybrid_search._kernels.math import apply_activation, clamp
from hybrid_search._kernels.mlp_params import (
    ACTION_HIGH,
    ACTION_LOW,
    ACTION_OFFSET,
    ACTION_SCALE,
    INPUT_SIZE,
    OFFSET,
    OUTPUT_SIZE,
    MlpParams,
)
from hybrid_search._kernels.simd import (
    SIMD_WIDTH,
    broadcast,
    fma,
    get_address,
    load_scalar,
    load_vector,
    log,
    masked_load,
    reduce_sum,
    select_less,
    store_vector,
)

_BLOCK_WIDTH = 4 * SIMD_WIDTH
"""The number of outputs that are accumulated together, which hides the latency of `fma`."""


@inline_function
def _apply_dense_layer(
    weights: int, input_size: int, output_size: int, inputs: int, outputs: int, lower_bound: float
) -> None:
    """Compute `outputs = max(inputs @ W + b, lower_bound)`. The arrays are passed as addresses."""
    bias_offset = input_size * output_size
    column = 0
    while column + _BLOCK_WIDTH <= output_size:
        block_sums = load_vector(weights, bias_offset + column, _BLOCK_WIDTH)
        row = 0
        while row < input_size:
            block_weights = load_vector(weights, column + row * output_size, _BLOCK_WIDTH)
            block_sums = fma(load_scalar(inputs, row), block_weights, block_sums)
            row += 1
        store_vector(outputs, column, select_less(block_sums, lower_bound, lower_bound, block_sums))
        column += _BLOCK_WIDTH
    while column < output_size:
        remaining_count = output_size - column
        sums = masked_load(weights, bias_offset + column, SIMD_WIDTH, remaining_count)
        row = 0
        while row < input_size:
            row_start = column + row * output_size
            row_weights = masked_load(weights, row_start, SIMD_WIDTH, remaining_count)
            sums = fma(load_scalar(inputs, row), row_weights, sums)
            row += 1
        store_vector(outputs, column, select_less(sums, lower_bound, lower_bound, sums))
        column += SIMD_WIDTH


@inline_function
def _apply_single_output_layer(
    weights: int, input_size: int, inputs: int, outputs: int, lower_bound: float
) -> None:
    """Compute a layer with one output as a dot product, since its weights are contiguous."""
    sums = broadcast(0.0, SIMD_WIDTH)
    row = 0
    while row + SIMD_WIDTH <= input_size:
        input_vector = load_vector(inputs, row, SIMD_WIDTH)
        sums = fma(input_vector, load_vector(weights, row, SIMD_WIDTH), sums)
        row += SIMD_WIDTH
    tail_weights = masked_load(weights, row, SIMD_WIDTH, input_size - row)
    tail_inputs = masked_load(inputs, row, SIMD_WIDTH, input_size - row)
    sums = fma(tail_inputs, tail_weights, sums)
    bias = load_scalar(weights, input_size)
    output = broadcast(reduce_sum(sums) + bias, SIMD_WIDTH)
    store_vector(outputs, 0, select_less(output, lower_bound, lower_bound, output))


@inline_function
def _normalize_observations(
    mlp: MlpParams, observations: np.ndarray, row_count: int, outputs: int, row_bytes: int
) -> Any:
    """Write normalized and clipped observations to rows that start at the address `outputs`.

    Returns:
        A vector that is zero if every observation is finite, and otherwise contains a NaN.
    """
    feature_count = observations.shape[1]
    scaling = mlp.scaling
    clip = np.float32(mlp.clip)
    nan_detector = broadcast(0.0, SIMD_WIDTH)
    for column in range(0, feature_count, SIMD_WIDTH):
        remaining_count = feature_count - column
        mean = masked_load(scaling, column, SIMD_WIDTH, remaining_count)
        inv_std = masked_load(scaling, scaling.shape[1] + column, SIMD_WIDTH, remaining_count)
        for row in range(row_count):
            index = row * feature_count + column
            features = masked_load(observations, index, SIMD_WIDTH, remaining_count)
            nan_detector += features - features  # This is NaN for a NaN or an infinity.
            standardized = (features - mean) * inv_std
            normalized = clamp(standardized, -clip, clip)
            excess = standardized - normalized
            if mlp.has_soft_clip and reduce_sum(excess * excess) > 0:
                # The quotient is 1 within the limit, except that it is NaN for 0.
                quotient = standardized / normalized
                normalized = normalized * (1.0 + log(select_less(1.0, quotient, quotient, 1.0)))
            store_vector(outputs + row * row_bytes, column, normalized)
    return nan_detector


@inline_function
def compute_dist_params(
    mlp: MlpParams,
    members: np.ndarray,
    observations: np.ndarray,
    scratch: np.ndarray,
    is_sampling: bool,
) -> bool:
    """Run the forward pass of member `members[row]` on `observations[row]`, for each row.

    All rows finish a layer before the next layer starts, so that the CPU can overlap their work.

    Args:
        mlp: The population's actors.
        members: `[rows]` member indices.
        observations: Contiguous float32 `[at least rows, input_size]` raw observations.
        scratch: From `mlp.create_scratch`, with at least as many rows. On return, `scratch[0, row]`
            starts with the row's distribution parameters, and `scratch[1, row]` with the last
            layer's inputs.
        is_sampling: Whether `add_exploration_noise` follows, which applies tanh itself if the
            network has a `log_std` layer.

    Returns:
        False if an observation or a distribution parameter is not finite.
    """
    row_count = len(members)
    row_bytes = scratch.strides[1]
    last_layer = len(mlp.layers) - 1
    # The layers alternate between the two buffers, and the last layer must write to buffer 0.
    first_output_buffer = last_layer & 1
    inputs = get_address(scratch) + (1 - first_output_buffer) * scratch.strides[0]
    outputs = get_address(scratch) + first_output_buffer * scratch.strides[0]
    nan_detector = _normalize_observations(mlp, observations, row_count, inputs, row_bytes)

    for layer in range(last_layer + 1):
        layer_address = get_address(mlp.params) + FLOAT32_BYTES * mlp.layers[layer, OFFSET]
        input_size = mlp.layers[layer, INPUT_SIZE]
        output_size = mlp.layers[layer, OUTPUT_SIZE]
        activation = mlp.activation
        first_activated_unit = 0
        if layer == last_layer:
            is_squashed = mlp.squash and not (is_sampling and mlp.has_std_layer)
            activation = TANH if is_squashed else LINEAR
            first_activated_unit = output_size - mlp.continuous_dim
        # ReLU is fused into the layer as a lower bound. Other activations take a second pass.
        lower_bound = np.float32(0 if activation == RELU else -np.inf)
        for row in range(row_count):
            weights = layer_address + members[row] * mlp.params.strides[0]
            row_inputs = inputs + row * row_bytes
            row_outputs = outputs + row * row_bytes
            if output_size == 1:
                _apply_single_output_layer(
                    weights, input_size, row_inputs, row_outputs, lower_bound
                )
            else:
                _apply_dense_layer(
                    weights, input_size, output_size, row_inputs, row_outputs, lower_bound
                )
        if activation != RELU and activation != LINEAR:
            for unit in range(first_activated_unit, output_size, SIMD_WIDTH):
                for row in range(row_count):
                    row_outputs = outputs + row * row_bytes
                    pre_activations = load_vector(row_outputs, unit, SIMD_WIDTH)
                    activations, _ = apply_activation(activation, pre_activations)
                    store_vector(row_outputs, unit, activations)
        inputs, outputs = outputs, inputs

    dist_param_count = mlp.layers[last_layer, OUTPUT_SIZE]
    for column in range(0, dist_param_count, SIMD_WIDTH):
        remaining_count = dist_param_count - column
        for row in range(row_count):
            dist_params = masked_load(inputs + row * row_bytes, column, SIMD_WIDTH, remaining_count)
            nan_detector += dist_params - dist_params
    return reduce_sum(nan_detector) == 0


@inline_function
def _compute_log_std(mlp: MlpParams, member: int, inputs: np.ndarray, action_index: int) -> Any:
    """Return the log standard deviation of a continuous action, given the last layer's inputs."""
    input_size = mlp.layers[-1, INPUT_SIZE]
    offset = mlp.layers[-1, OFFSET] + (input_size + 1) * mlp.layers[-1, OUTPUT_SIZE] + action_index
    if not mlp.has_std_layer:
        return mlp.params[member, offset]
    log_std = mlp.params[member, offset + input_size * mlp.continuous_dim]
    for row in range(input_size):
        log_std += inputs[row] * mlp.params[member, offset + row * mlp.continuous_dim]
    return min(max(log_std, np.float32(MIN_LOG_STD)), np.float32(MAX_LOG_STD))


@inline_function
def add_exploration_noise(
    mlp: MlpParams,
    member: int,
    scratch: np.ndarray,
    noise: np.ndarray,
    recorded_dist_params: np.ndarray,
) -> bool:
    """Perturb distribution parameters so that their mode is a sample of the distribution.

    Args:
        mlp: The population's actors.
        member: The member whose `log_std` scales the noise of the Gaussian means.
        scratch: As `compute_dist_params` left it for one row. The distribution parameters in
            `scratch[0, 0]` are modified in place.
        noise: One value for each parameter: logistic for a binary action, Gumbel for a categorical
            action, and standard normal for a continuous action.
        recorded_dist_params: Receives the unperturbed parameters.

    Returns:
        False if a perturbed parameter is not finite.
    """
    dist_params = scratch[0, 0]
    logit_count = len(noise) - mlp.continuous_dim
    is_finite = True
    for index in range(len(noise)):
        recorded_dist_params[index] = dist_params[index]
        perturbation = noise[index]
        is_mean = index >= logit_count
        if is_mean:
            log_std = _compute_log_std(mlp, member, scratch[1, 0], index - logit_count)
            perturbation *= math.exp(log_std)
        dist_params[index] += perturbation
        is_finite &= math.isfinite(dist_params[index])
        if is_mean and mlp.has_std_layer:
            dist_params[index] = math.tanh(dist_params[index])
    return is_finite


@inline_function
def select_action(
    mlp: MlpParams,
    dist_params: np.ndarray,
    mask: np.ndarray,
    action: np.ndarray,
    env_action: np.ndarray,
) -> bool:
    """Select the mode of an action distribution.

    Args:
        mlp: The population's actors.
        dist_params: One row of distribution parameters.
        mask: For each categorical logit, whether it may be chosen. An empty array allows all.
        action: Receives the flat action in the network's units.
        env_action: Receives the flat action after `mlp.action_map` has scaled and clipped it.

    Returns:
        False if the mask allows no category of some action.
    """
    action_map = mlp.action_map
    offset = 0
    for index in range(len(env_action)):
        value = dist_params[uintp(offset)]
        param_count = 1
        if index < mlp.binary_dim:
            value = np.float32(value > 0)
        elif index < mlp.binary_dim + len(mlp.category_sizes):
            param_count = mlp.category_sizes[index - mlp.binary_dim]
            argmax = -1
            for logit_index in range(offset, offset + param_count):
                if len(mask) != 0 and not mask[logit_index]:
                    continue
                if argmax < 0 or dist_params[logit_index] > dist_params[argmax]:
                    argmax = logit_index
            if argmax < 0:
                return False
            value = np.float32(argmax - offset)
        action[index] = value

        env_value = action_map[ACTION_OFFSET, index] + action_map[ACTION_SCALE, index] * value
        low = action_map[ACTION_LOW, index]
        high = action_map[ACTION_HIGH, index]
        if env_value < low:
            env_value = low
        elif env_value > high:
            env_value = high
        env_action[index] = env_value
        offset += param_count
    return True


@inline_function
def accumulate_moments(observation: np.ndarray, moments: np.ndarray) -> None:
    """Add `observation` and its square to the `[2, features]` sums, unless `moments` is empty."""
    for index in range(moments.shape[1]):
        value = np.float64(observation[index])
        moments[0, index] += value
        moments[1, index] += value * value


@kernel
def sample_actions(
    mlp: MlpParams,
    members: np.ndarray,
    observations: np.ndarray,
    masks: np.ndarray,
    step: int,
    noise: np.ndarray,
    dist_params: np.ndarray,
    actions: np.ndarray,
    env_actions: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Sample an action for every env, and record it in a rollout's arrays.

    Args:
        mlp: The population's actors.
        members: `[envs]` index of the member that acts in each env.
        observations: float32 `[envs, input_size]` inputs of the MLP.
        masks: bool `[envs, logits]` action masks, with no columns if the env has none.
        step: The index into the time axis of `noise`, `dist_params` and `actions`.
        noise: float32 `[envs, horizon, dist_params]`; see `add_exploration_noise`.
        dist_params: float32 `[envs, horizon, dist_params]`. Receives the unmasked parameters.
        actions: float32 `[envs, horizon, action_size]`. Receives the unclipped samples.
        env_actions: float64 `[envs, action_size]`. Receives the actions in the env's units.
        scratch: From `mlp.create_scratch()`.

    Returns:
        False if a value is not finite or a mask allows no action.
    """
    for env_index in range(len(members)):
        output = scratch[0, 0]
        rows = slice(env_index, env_index + 1)
        if not compute_dist_params(mlp, members[rows], observations[rows], scratch, True):
            return False
        if not add_exploration_noise(
            mlp, members[env_index], scratch, noise[env_index, step], dist_params[env_index, step]
        ):
            return False
        if not select_action(
            mlp, output, masks[env_index], actions[env_index, step], env_actions[env_index]
        ):
            return False
    return True


@kernel
def select_deterministic_actions(
    mlp: MlpParams,
    members: np.ndarray,
    observations: np.ndarray,
    masks: np.ndarray,
    env_indices: np.ndarray,
    moments: np.ndarray,
    env_actions: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Select the most likely action for some of the envs.

    Args:
        mlp: The population's actors.
        members: `[envs]` index of the member that acts in each env.
        observations: float32 `[envs, input_size]` inputs of the MLP.
        masks: bool `[envs, logits]` action masks, with no columns if the env has none.
        env_indices: The envs to act in.
        moments: float64 `[envs, 2, input_size or 0]` sums of the observations and of their squares,
            to which the current observations are added.
        env_actions: float64 `[envs, action_size]`. Receives the actions in the env's units.
        scratch: From `mlp.create_scratch()`.

    Returns:
        False if a value is not finite or a mask allows no action.
    """
    for env_index in env_indices:
        accumulate_moments(observations[env_index], moments[env_index])
        rows = slice(env_index, env_index + 1)
        if not compute_dist_params(mlp, members[rows], observations[rows], scratch, False):
            return False
        output = scratch[0, 0]
        unused_action = scratch[1, 0]
        if not select_action(mlp, output, masks[env_index], unused_action, env_actions[env_index]):
            return False
    return True
