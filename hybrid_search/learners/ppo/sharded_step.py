"""A minibatch step of a large network, with its samples split into shards that run on threads.

The number of shards depends only on the amount of work, never on the number of cores, so the sums
and hence the results are the same on any number of threads.
"""

import itertools
import math

import torch
from torch import Tensor

from hybrid_search.learners.ppo.minibatch_step import (
    Minibatch,
    MinibatchGradient,
    PpoMinibatchStep,
    StepCoefficients,
    TrainState,
    compute_clip_factor,
)
from hybrid_search.runtime.thread_pool import ThreadPool

MIN_SHARD_MULTIPLICATIONS = 5e7
"""A shard with less work would spend most of its time in Python."""

MIN_SHARD_SIZE = 64
MAX_SHARD_COUNT = 8

GRADIENT_BLOCK_SIZE = 2**16
"""Gradients are summed and applied in blocks of this many floats, which fit the cache."""


def get_shard_count(step: PpoMinibatchStep) -> int:
    """Return the number of shards for a minibatch, which is a power of two."""
    architecture = step.network.architecture
    if architecture.module:  # A user's module is not thread-safe.
        return 1
    shard_count = 1
    while shard_count < MAX_SHARD_COUNT:
        next_shard_size = step.batch_size // (2 * shard_count)
        if next_shard_size < max(MIN_SHARD_SIZE, step.sequence_length):
            break
        if next_shard_size * architecture.multiplication_count < MIN_SHARD_MULTIPLICATIONS:
            break
        shard_count *= 2
    return shard_count


def _sum_shard_gradients(shard_blocks: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Return the sum of two or more shards' versions of one block, and its squared norm."""
    first_block, second_block, *other_blocks = shard_blocks
    block_sum = first_block + second_block
    for block in other_blocks:
        block_sum += block
    return block_sum, block_sum.square().sum(1, keepdim=True)


class ShardedMinibatchStep:
    """Takes the step of a `PpoMinibatchStep`, with the gradient summed over shards.

    Args:
        step: A step for which `get_shard_count` is at least 2.
        thread_pool: Runs the shards, and then the blocks of the gradient.
    """

    def __init__(self, step: PpoMinibatchStep, thread_pool: ThreadPool) -> None:
        self._step = step
        self._thread_pool = thread_pool
        sequence_count = step.batch_size // step.sequence_length
        self._shard_size = math.ceil(sequence_count / get_shard_count(step)) * step.sequence_length

    def update_params(
        self, state: TrainState, minibatch: Minibatch, coefficients: StepCoefficients
    ) -> Tensor:
        """Take one optimizer step, as `PpoMinibatchStep.update_params` does."""

        def differentiate_shard(samples: Tensor, sample_weights: Tensor) -> MinibatchGradient:
            shard = Minibatch(samples, sample_weights, minibatch.images)
            result = self._step.compute_gradient(state.params, shard, coefficients.loss_settings)
            blocks = [
                block for part in result.parts for block in part.split(GRADIENT_BLOCK_SIZE, 1)
            ]
            return MinibatchGradient(blocks, result.statistics)

        shard_results = self._thread_pool.map(
            differentiate_shard,
            minibatch.packed_samples.split(self._shard_size, 1),
            minibatch.sample_weights.split(self._shard_size),
        )
        blocks_by_position = zip(*(result.parts for result in shard_results), strict=True)
        block_sums = self._thread_pool.map(_sum_shard_gradients, blocks_by_position)
        blocks, squared_norms = zip(*block_sums, strict=True)

        clip_factor = None
        if coefficients.max_grad_norm is not None:
            squared_norm = torch.stack(squared_norms).sum(0)
            clip_factor = compute_clip_factor(squared_norm, coefficients.max_grad_norm)

        def apply_block(block: Tensor, start: int) -> None:
            if clip_factor is not None:
                block.mul_(clip_factor)
            block_state = state.select_columns(slice(start, start + block.shape[1]))
            self._step.apply_gradient(block_state, block, coefficients.hyperparams)

        block_starts = itertools.accumulate((block.shape[1] for block in blocks[:-1]), initial=0)
        self._thread_pool.map(apply_block, blocks, block_starts)

        statistics = shard_results[0].statistics
        for result in shard_results[1:]:
            statistics = statistics + result.statistics
        return statistics
