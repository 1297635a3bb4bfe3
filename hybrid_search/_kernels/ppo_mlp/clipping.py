"""Clipping of the gradient's norm, of which two threads may each hold a part."""

from typing import Any

import numpy as np

from hybrid_search._kernels.barrier import barrier_wait
from hybrid_search._kernels.constants import FLOAT32_BYTES
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.jit import device_function
from hybrid_search._kernels.simd import (
    SIMD_WIDTH,
    broadcast,
    fma,
    load_scalar,
    masked_load,
    reduce_sum,
    store_vector,
)

_NORM_EPSILON = np.float32(1e-6)
"""As in `torch.nn.utils.clip_grad_norm_`."""

# A buffer of squared norms has one vector for the actor's and one for the critic's. One thread can
# be a step ahead of the other, so consecutive steps alternate between two buffers.
_ACTOR_NORM_INDEX = 0
_CRITIC_NORM_INDEX = SIMD_WIDTH
NORM_BUFFER_SIZE = 2 * SIMD_WIDTH
NORM_BUFFER_COUNT = 2


@device_function
def _sum_squares(values: int, start: int, end: int) -> np.float32:
    """Return the sum of the squares of `values[start:end]`."""
    partial_sums = broadcast(0.0, TILE_WIDTH)
    index = start
    while index < end:
        vector = masked_load(values, index, TILE_WIDTH, end - index)
        partial_sums = fma(vector, vector, partial_sums)
        index += TILE_WIDTH
    return reduce_sum(partial_sums)


@device_function
def compute_clip_factor(job: Any, step: int) -> np.float32:
    """Return the factor that clips the whole gradient's norm to `job.max_grad_norm`.

    This is the only point at which the actor's and the critic's threads wait for each other. Their
    squared norms are summed separately even on one thread, so the result is the same either way.

    Args:
        job: A `JOB_RECORD`.
        step: The index of the optimizer step within this update.
    """
    if job.max_grad_norm == 0:
        return np.float32(1)
    norms = job.squared_norms + FLOAT32_BYTES * NORM_BUFFER_SIZE * (step % NORM_BUFFER_COUNT)
    if job.updates_actor:
        squared_norm = _sum_squares(job.gradient, 0, job.policy_param_count)
        store_vector(norms, _ACTOR_NORM_INDEX, broadcast(squared_norm, SIMD_WIDTH))
    if job.updates_critic:
        squared_norm = _sum_squares(job.gradient, job.policy_param_count, job.param_count)
        store_vector(norms, _CRITIC_NORM_INDEX, broadcast(squared_norm, SIMD_WIDTH))
    barrier_wait(job.barrier_counter, job.peer_barrier_counter)
    norm = np.sqrt(load_scalar(norms, _ACTOR_NORM_INDEX) + load_scalar(norms, _CRITIC_NORM_INDEX))
    return min(np.float32(1), job.max_grad_norm / (norm + _NORM_EPSILON))
