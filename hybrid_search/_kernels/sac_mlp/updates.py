"""The kernel that Python calls, and the four phases of an update.

Each phase has two independent parts, and a barrier follows it. One thread runs both parts in turn,
or two threads run one each, with the same result.

    phase                                        a part
    1. compute the critics' target               half of the batch
    2. step the critics and their targets        one critic
    3. compute the actor's gradient              half of the batch
    4. step the actor and the temperature        half of the actor's parameters

The phases pass the samples through the networks in blocks that fit the cache. `run_sac_updates`
documents the arguments that they share.
"""

from typing import Any

import numpy as np

from hybrid_search._kernels.barrier import barrier_wait
from hybrid_search._kernels.constants import FLOAT32_BYTES
from hybrid_search._kernels.dense import LAYER_RECORD
from hybrid_search._kernels.gemm import TILE_WIDTH, gemm
from hybrid_search._kernels.jit import device_function, inline_function, kernel
from hybrid_search._kernels.optimizer_step import apply_optimizer_step
from hybrid_search._kernels.sac_mlp.networks import backward_network, forward_network
from hybrid_search._kernels.sac_mlp.policy import differentiate_policy, sample_actions
from hybrid_search._kernels.sac_mlp.records import (
    ACTOR,
    ENTROPY,
    JOB_RECORD,
    LOG_TEMPERATURE,
    PART_COUNT,
    POLICY_LOSS,
    Q_VALUE,
    VALUE_LOSS,
    VECTOR_RECORD,
)
from hybrid_search._kernels.sac_mlp.values import (
    compute_target,
    differentiate_actor_loss,
    differentiate_critic_loss,
)
from hybrid_search._kernels.simd import (
    SIMD_WIDTH,
    broadcast,
    get_address,
    load_scalar,
    load_vector,
    masked_store,
    store_scalar,
    store_vector,
)

_NO_SCALING = np.float32(1)


@inline_function
def _get_row_address(array: np.ndarray, index: int) -> int:
    return get_address(array) + index * array.strides[0]


@device_function
def _load_samples(job: Any, rows: int, source: int, width: int, start: int, end: int) -> None:
    """Transpose the samples from `start` to `end` of the `[batch, width]` `source` into `rows`.

    The last vector of each row is padded with zeros.
    """
    stride = job.stride
    count = end - start
    for row in range(width):
        last_vector = row * stride + (count - 1) // TILE_WIDTH * TILE_WIDTH
        store_vector(rows, last_vector, broadcast(0.0, TILE_WIDTH))
        for column in range(count):
            value = load_scalar(source, (start + column) * width + row)
            store_scalar(rows, row * stride + column, value)


@device_function
def _begin_block(job: Any, features: int, start: int, end: int) -> int:
    """Load the critics' features and the weights of a block, and return its padded size."""
    _load_samples(job, job.critic_inputs, features, job.feature_dim, start, end)
    count = end - start
    weights = broadcast(1 / job.batch_size, TILE_WIDTH)
    for column in range(0, count, TILE_WIDTH):
        store_vector(job.sample_weights, column, broadcast(0.0, TILE_WIDTH))
        masked_store(job.sample_weights, column, weights, count - column)
    return count + (-count) % TILE_WIDTH


@inline_function
def _run_actor(job: Any, actor: np.ndarray, params: int, sample_count: int) -> None:
    """Sample actions for the features in `job.critic_inputs`, with the noise in `job.noise`."""
    for row in range(job.feature_dim):
        for index in range(row * job.stride, row * job.stride + sample_count, TILE_WIDTH):
            store_vector(job.actor_inputs, index, load_vector(job.critic_inputs, index, TILE_WIDTH))
    forward_network(job, actor, params, sample_count)
    sample_actions(job, actor, sample_count)


@inline_function
def _compute_temperature(vectors: np.ndarray) -> np.float32:
    return np.exp(load_scalar(vectors[LOG_TEMPERATURE].params, 0))


@inline_function
def _compute_targets(
    job: Any,
    vectors: np.ndarray,
    actor: np.ndarray,
    critics: np.ndarray,
    half: int,
    next_features: int,
    noise: int,
    rewards: int,
    discounts: int,
) -> None:
    """Write the target of one half of the batch to `job.targets`."""
    temperature = _compute_temperature(vectors)
    half_end = min((half + 1) * job.half_size, job.batch_size)
    for start in range(half * job.half_size, half_end, job.block_size):
        end = min(start + job.block_size, half_end)
        sample_count = _begin_block(job, next_features, start, end)
        _load_samples(job, job.noise, noise, job.action_size, start, end)
        _load_samples(job, job.rewards, rewards, 1, start, end)
        _load_samples(job, job.discounts, discounts, 1, start, end)
        _run_actor(job, actor, vectors[ACTOR].params, sample_count)
        for critic in range(PART_COUNT):
            forward_network(job, critics[critic], vectors[critic].average, sample_count)
        targets = job.targets + FLOAT32_BYTES * start
        for column in range(0, sample_count, TILE_WIDTH):
            compute_target(job, critics[0, -1], critics[1, -1], column, temperature, targets)


@inline_function
def _step_critic(
    job: Any,
    vector: Any,
    layers: np.ndarray,
    features: int,
    actions: int,
    hyperparams: int,
    statistics: np.ndarray,
) -> None:
    """Update one critic and its target critic, and add to the part's `statistics`."""
    for start in range(0, job.batch_size, job.block_size):
        end = min(start + job.block_size, job.batch_size)
        sample_count = _begin_block(job, features, start, end)
        _load_samples(job, job.actions, actions, job.action_size, start, end)
        forward_network(job, layers, vector.params, sample_count)
        targets = job.targets + FLOAT32_BYTES * start
        for column in range(0, sample_count, TILE_WIDTH):
            loss, q_value = differentiate_critic_loss(job, layers[-1], column, targets)
            statistics[VALUE_LOSS] += loss
            statistics[Q_VALUE] += q_value / PART_COUNT
        backward_network(job, layers, vector.params, sample_count, job.gradient, start > 0)
    apply_optimizer_step(vector, job.gradient, _NO_SCALING, hyperparams, 0, vector.size)


@inline_function
def _backpropagate_to_actions(
    job: Any, layers: np.ndarray, params: int, sample_count: int, accumulate: bool
) -> None:
    """Backpropagate through one critic, and write or add the result to `job.action_gradient`."""
    backward_network(job, layers, params, sample_count, 0, False)
    unit_count = layers[0].output_size
    gemm(
        params + FLOAT32_BYTES * job.feature_dim * unit_count,
        unit_count,
        1,
        layers[0].output_gradient,
        job.stride,
        job.action_gradient,
        job.stride,
        job.action_size,
        unit_count,
        sample_count,
        accumulate,
    )


@inline_function
def _compute_actor_gradient(
    job: Any,
    vectors: np.ndarray,
    actor: np.ndarray,
    critics: np.ndarray,
    half: int,
    features: int,
    noise: int,
    statistics: np.ndarray,
) -> None:
    """Write row `half` of `job.actor_gradients`, and add to the part's `statistics`."""
    temperature = _compute_temperature(vectors)
    actor_params = vectors[ACTOR].params
    gradient = job.actor_gradients + FLOAT32_BYTES * half * job.actor_gradient_stride
    half_start = half * job.half_size
    half_end = min(half_start + job.half_size, job.batch_size)
    for start in range(half_start, half_end, job.block_size):
        end = min(start + job.block_size, half_end)
        sample_count = _begin_block(job, features, start, end)
        _load_samples(job, job.noise, noise, job.action_size, start, end)
        _run_actor(job, actor, actor_params, sample_count)
        for critic in range(PART_COUNT):
            forward_network(job, critics[critic], vectors[critic].params, sample_count)
        for column in range(0, sample_count, TILE_WIDTH):
            loss, entropy = differentiate_actor_loss(
                job, critics[0, -1], critics[1, -1], column, temperature
            )
            statistics[POLICY_LOSS] += loss
            statistics[ENTROPY] += entropy
        for critic in range(PART_COUNT):
            _backpropagate_to_actions(
                job, critics[critic], vectors[critic].params, sample_count, critic > 0
            )
        differentiate_policy(job, actor, sample_count, temperature)
        backward_network(job, actor, actor_params, sample_count, gradient, start > half_start)


@inline_function
def _step_actor(job: Any, vector: Any, half: int, hyperparams: int) -> None:
    """Add the two rows of `job.actor_gradients`, and update one half of the actor's parameters."""
    gradients = job.actor_gradients
    middle = vector.size // (2 * SIMD_WIDTH) * SIMD_WIDTH
    start, end = (middle, vector.size) if half else (0, middle)
    for index in range(start, end, SIMD_WIDTH):
        first = load_vector(gradients, index, SIMD_WIDTH)
        second = load_vector(gradients, job.actor_gradient_stride + index, SIMD_WIDTH)
        store_vector(gradients, index, first + second)
    apply_optimizer_step(vector, gradients, _NO_SCALING, hyperparams, start, end)


@kernel
def run_sac_updates(
    job_array: np.ndarray,
    vectors: np.ndarray,
    actor: np.ndarray,
    critics: np.ndarray,
    statistics: np.ndarray,
    target_entropy: float,
    features: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    next_features: np.ndarray,
    next_action_noise: np.ndarray,
    action_noise: np.ndarray,
    is_actor_update: np.ndarray,
    critic_hyperparams: np.ndarray,
    actor_hyperparams: np.ndarray,
) -> None:
    """Run one thread's parts of consecutive updates.

    Args:
        job_array: One `JOB_RECORD`.
        vectors: The `VECTOR_RECORD`s of the two critics, the actor and the log temperature.
        actor: This thread's `LAYER_RECORD`s of the actor. The last two output μ and log σ.
        critics: This thread's `[2, layers]` `LAYER_RECORD`s of the critics or of their targets.
        statistics: `[PART_COUNT, updates, STATISTIC_COUNT]` float32 zeros, which receive each
            part's share of the minibatch means.
        target_entropy: The entropy towards which the temperature steers the policy.
        features: As in `UpdateBatch`.
        actions: As in `UpdateBatch`.
        rewards: As in `UpdateBatch`.
        discounts: As in `UpdateBatch`.
        next_features: As in `UpdateBatch`.
        next_action_noise: As in `UpdateBatch`.
        action_noise: As in `UpdateBatch`.
        is_actor_update: As in `UpdateBatch`.
        critic_hyperparams: As in `UpdateBatch`.
        actor_hyperparams: As in `UpdateBatch`.
    """
    job = job_array[0]
    actor_update = 0
    for update in range(len(is_actor_update)):
        for part in range(job.first_part, job.end_part):
            _compute_targets(
                job,
                vectors,
                actor,
                critics,
                part,
                _get_row_address(next_features, update),
                _get_row_address(next_action_noise, update),
                _get_row_address(rewards, update),
                _get_row_address(discounts, update),
            )
        barrier_wait(job.barrier_counter, job.peer_barrier_counter)

        for part in range(job.first_part, job.end_part):
            _step_critic(
                job,
                vectors[part],
                critics[0],
                _get_row_address(features, update),
                _get_row_address(actions, update),
                _get_row_address(critic_hyperparams, update),
                statistics[part, update],
            )
        barrier_wait(job.barrier_counter, job.peer_barrier_counter)
        if not is_actor_update[update]:
            continue

        for part in range(job.first_part, job.end_part):
            _compute_actor_gradient(
                job,
                vectors,
                actor,
                critics,
                part,
                _get_row_address(features, update),
                _get_row_address(action_noise, actor_update),
                statistics[part, update],
            )
        barrier_wait(job.barrier_counter, job.peer_barrier_counter)

        hyperparams = _get_row_address(actor_hyperparams, actor_update)
        for part in range(job.first_part, job.end_part):
            _step_actor(job, vectors[ACTOR], part, hyperparams)
        if job.first_part == 0:
            # The temperature's loss is log α × (entropy − target entropy).
            entropy = statistics[0, update, ENTROPY] + statistics[1, update, ENTROPY]
            store_scalar(job.gradient, 0, entropy - target_entropy)
            apply_optimizer_step(
                vectors[LOG_TEMPERATURE], job.gradient, _NO_SCALING, hyperparams, 0, 1
            )
        barrier_wait(job.barrier_counter, job.peer_barrier_counter)
        actor_update += 1


def precompile_sac_kernel() -> None:
    """Compile `run_sac_updates`, or load it from the cache, by running no updates."""
    matrix = np.zeros((0, 0), np.float32)
    tensor = np.zeros((0, 0, 0), np.float32)
    run_sac_updates(
        job_array=np.zeros(1, JOB_RECORD),
        vectors=np.zeros(0, VECTOR_RECORD),
        actor=np.zeros(0, LAYER_RECORD),
        critics=np.zeros((0, 0), LAYER_RECORD),
        statistics=tensor,
        target_entropy=0.0,
        features=tensor,
        actions=tensor,
        rewards=matrix,
        discounts=matrix,
        next_features=tensor,
        next_action_noise=tensor,
        action_noise=tensor,
        is_actor_update=np.zeros(0, bool),
        critic_hyperparams=matrix,
        actor_hyperparams=matrix,
    )
