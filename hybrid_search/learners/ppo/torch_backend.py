"""Runs PPO's epochs of minibatches with torch and autograd, for any network, loss and device."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_search.learners.ppo.batch import ImageBuffer, get_column_count
from hybrid_search.learners.ppo.loss import STATISTIC_NAMES
from hybrid_search.learners.ppo.minibatch_step import (
    Minibatch,
    PpoMinibatchStep,
    StepCoefficients,
    TrainState,
)
from hybrid_search.learners.ppo.sharded_step import ShardedMinibatchStep, get_shard_count
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.runtime.thread_pool import ThreadPool


class _MemberGroup(NamedTuple):
    """Views for the members that take their steps together."""

    state: TrainState
    statistic_sums: Tensor
    minibatch_samples: tuple[Tensor, ...]


def _create_sample_weights(sample_count: int, batch_size: int, device: torch.device) -> Tensor:
    """Return `[minibatches, batch_size]` weights, which are 0 for the last minibatch's padding."""
    minibatch_count = math.ceil(sample_count / batch_size)
    last_size = sample_count - (minibatch_count - 1) * batch_size
    sample_weights = create_zeros(minibatch_count, batch_size, device=device).fill_(1 / batch_size)
    sample_weights[-1] = (torch.arange(batch_size) < last_size) / last_size
    return sample_weights


class TorchBackend:
    """Shuffles the batch for each epoch, and takes one torch step per minibatch.

    A short last minibatch is padded, so that every step has the same shapes.

    Args:
        step: The definition of an optimizer step.
        state: The parameters and moments, which `run_epochs` changes in place.
        sequence_indices: `[members * sequences, sequence_length]` rows of the flattened batch.
        thread_pool: Runs the shards of a large network's minibatch.
    """

    def __init__(
        self,
        step: PpoMinibatchStep,
        state: TrainState,
        sequence_indices: np.ndarray,
        thread_pool: ThreadPool,
    ) -> None:
        member_count = len(state.params)
        device = state.params.device
        sequence_count = len(sequence_indices) // member_count
        self._device = device
        self._unsharded_step = step
        self._sequence_indices = torch.from_numpy(sequence_indices).to(device)
        self._member_offsets = sequence_count * np.arange(member_count)[:, None]
        self._max_grad_norm = None
        if step.max_grad_norm is not None:
            self._max_grad_norm = self._to_scalar_tensor(step.max_grad_norm)

        sample_count = sequence_count * step.sequence_length
        self._sample_weights = _create_sample_weights(
            sample_count, step.batch_size, device
        ).unbind()
        minibatch_count = len(self._sample_weights)
        padded_count = minibatch_count * step.batch_size
        column_count = get_column_count(step.network.architecture)
        order_shape = (member_count, padded_count // step.sequence_length)
        self._sequence_order = np.zeros(order_shape, np.int64)
        self._shuffled_rows = create_zeros(member_count * padded_count, column_count, device=device)
        self._statistic_sums = create_zeros(member_count, len(STATISTIC_NAMES), device=device)

        # Members are batched together, unless each minibatch is large enough to fill the threads.
        self._step: PpoMinibatchStep | ShardedMinibatchStep = step
        member_slices = [slice(None)]
        if device.type == "cpu" and get_shard_count(step) > 1:
            self._step = ShardedMinibatchStep(step, thread_pool)
            member_slices = [slice(member, member + 1) for member in range(member_count)]
        samples = self._shuffled_rows.view(member_count, minibatch_count, step.batch_size, -1)
        self._member_groups = [
            _MemberGroup(
                state=state.select_members(members),
                statistic_sums=self._statistic_sums[members],
                minibatch_samples=samples[members].unbind(1),
            )
            for members in member_slices
        ]

    def run_epochs(
        self,
        packed_batch: Tensor,
        images: ImageBuffer | None,
        permutations: np.ndarray,
        hyperparams: np.ndarray,
        loss_settings: Mapping[str, Any],
    ) -> np.ndarray:
        """Take one optimizer step for each minibatch of each epoch.

        Args:
            packed_batch: `[members, samples, columns]`.
            images: The images that the batch refers to, if any.
            permutations: `[epochs, members, sequences]`: the order of the sequences.
            hyperparams: `[steps, count]` float32 arguments of the optimizer's update rule.
            loss_settings: The settings that the loss reads. It receives floats as tensors.

        Returns:
            The sums of `STATISTIC_NAMES` over the steps, with a row per member.
        """
        self._statistic_sums.zero_()
        settings = SimpleNamespace()
        for name, value in loss_settings.items():
            is_float = isinstance(value, float)
            setattr(settings, name, self._to_scalar_tensor(value) if is_float else value)
        hyperparams_by_epoch = torch.tensor(hyperparams, device=self._device).chunk(
            len(permutations)
        )

        for permutation, epoch_hyperparams in zip(permutations, hyperparams_by_epoch, strict=True):
            self._shuffle_batch(packed_batch, permutation)
            for group in self._member_groups:
                for index, step_hyperparams in enumerate(epoch_hyperparams.unbind()):
                    minibatch = Minibatch(
                        group.minibatch_samples[index], self._sample_weights[index], images
                    )
                    coefficients = StepCoefficients(
                        settings, self._max_grad_norm, step_hyperparams.unbind()
                    )
                    statistics = self._step.update_params(group.state, minibatch, coefficients)
                    group.statistic_sums.add_(statistics)
        if self._unsharded_step.network.architecture.batch_norm_slices:
            self._update_batch_norm(images)
        return self._statistic_sums.cpu().numpy()

    def _update_batch_norm(self, images: ImageBuffer | None) -> None:
        """Update the running statistics from the first minibatch, which has no padding.

        They are constant during a rollout and its epochs, so only the weights change the ratios.
        """
        for group in self._member_groups:
            minibatch = Minibatch(group.minibatch_samples[0], self._sample_weights[0], images)
            self._unsharded_step.update_batch_norm(group.state.params, minibatch)

    def _shuffle_batch(self, packed_batch: Tensor, permutation: np.ndarray) -> None:
        """Gather one epoch's minibatches. The padding repeats each member's first sequence."""
        sequence_count = permutation.shape[1]
        order = self._sequence_order
        order[:, :sequence_count] = permutation + self._member_offsets
        order[:, sequence_count:] = order[:, :1]
        rows = self._sequence_indices[torch.from_numpy(order.ravel()).to(self._device)]
        torch.index_select(packed_batch.flatten(0, 1), 0, rows.flatten(), out=self._shuffled_rows)

    def _to_scalar_tensor(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float32, device=self._device)
