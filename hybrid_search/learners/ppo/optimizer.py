"""The PPO update: epochs of shuffled minibatches over each member's batch."""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hybrid_search.learners.optimizers import OptimizerState, compute_hyperparams
from hybrid_search.learners.ppo.batch import ImageBuffer
from hybrid_search.learners.ppo.loss import LossFunction, find_loss_settings, ppo_loss
from hybrid_search.learners.ppo.minibatch_step import PpoMinibatchStep, TrainState
from hybrid_search.learners.ppo.numba_backend import NumbaMlpBackend
from hybrid_search.learners.ppo.torch_backend import TorchBackend
from hybrid_search.networks.torch_network import TorchNetwork, create_zeros
from hybrid_search.runtime.thread_pool import ThreadPool
from hybrid_search.settings.algo import RefineSettings
from hybrid_search.settings.optimizer import OptimizerSettings


def compute_sequence_indices(env_count: int, horizon: int, sequence_length: int) -> np.ndarray:
    """Split flattened `[env_count, horizon]` steps into sequences of consecutive steps.

    If `sequence_length` does not divide `horizon`, an env's last sequence overlaps the one before.

    Returns:
        `[sequences, sequence_length]` indices, env by env.
    """
    start_steps = np.minimum(np.arange(0, horizon, sequence_length), horizon - sequence_length)
    start_indices = horizon * np.arange(env_count)[:, None] + start_steps
    return start_indices.reshape(-1, 1) + np.arange(sequence_length)


class PpoOptimizer:
    """Owns the members' parameters and optimizer state, and updates them from a batch.

    The update runs in the compiled kernel if `use_kernel` is set, the network is an MLP on the CPU
    and the loss is `ppo_loss`. In every other case it runs in torch, with autograd.

    Args:
        network: The network.
        settings: PPO's settings. Each member's batch has `num_envs * horizon` samples.
        optimizer_settings: The optimizer and its constants.
        member_count: The number of members.
        device: Where the parameters are stored.
        use_kernel: Whether to use the compiled kernel where that is possible.
        thread_pool: The threads that the update may use.
        bptt_length: The consecutive steps in a training sequence, or 1 without a GRU.
        loss: The per-sample loss.

    Attributes:
        parameters: `[members, P]`, updated in place.
        state: The optimizer's moments and step count.
        variables: The float settings that the loss reads. They may be changed between updates.
        minibatch_step: The definition of one optimizer step.

    Raises:
        ConfigError: If `loss` does not return one value per member and sample.
    """

    def __init__(
        self,
        network: TorchNetwork,
        settings: RefineSettings,
        optimizer_settings: OptimizerSettings,
        *,
        member_count: int,
        device: torch.device,
        use_kernel: bool,
        thread_pool: ThreadPool,
        bptt_length: int = 1,
        loss: LossFunction = ppo_loss,
    ) -> None:
        architecture = network.architecture
        self._network = network
        self._settings = settings
        self._optimizer_settings = optimizer_settings
        self._use_kernel = use_kernel
        self._thread_pool = thread_pool
        self._bptt_length = bptt_length
        self._loss = loss
        self._initial_loss_settings = find_loss_settings(loss, architecture, settings)
        self.variables = {
            name: value
            for name, value in self._initial_loss_settings.items()
            if isinstance(value, float)
        }
        self.parameters = create_zeros(member_count, architecture.param_count, device=device)
        self.state = OptimizerState(
            optimizer_settings.name, member_count, architecture.param_count, device
        )
        self._create_backend(settings.num_envs, settings.horizon)

    def with_rollout_shape(self, num_envs: int, horizon: int) -> Self:
        """Return an optimizer for another batch size, which shares the parameters and all state."""
        optimizer = copy.copy(self)
        optimizer._create_backend(num_envs, horizon)
        return optimizer

    def _create_backend(self, num_envs: int, horizon: int) -> None:
        """Divide `num_envs * horizon` samples per member into minibatches, and allocate buffers."""
        settings = self._settings
        architecture = self._network.architecture
        member_count = len(self.parameters)
        sequence_length = min(self._bptt_length, horizon)
        sequence_indices = compute_sequence_indices(
            member_count * num_envs, horizon, sequence_length
        )
        sequence_count = len(sequence_indices) // member_count
        sequences_per_batch = min(max(1, settings.batch_size // sequence_length), sequence_count)
        self._steps_per_update = settings.epochs * math.ceil(sequence_count / sequences_per_batch)
        self._unshuffled = np.tile(np.arange(sequence_count), (settings.epochs, member_count, 1))

        action_layout = architecture.action
        has_bounded_action = action_layout.continuous_dim > len(action_layout.unbounded_indices)
        self.minibatch_step = PpoMinibatchStep(
            network=self._network,
            batch_size=sequences_per_batch * sequence_length,
            sequence_length=sequence_length,
            optimizer_name=self._optimizer_settings.name,
            max_grad_norm=settings.max_grad_norm,
            loss=self._loss,
            bound_coef=(settings.bound_coef or 0.0) if has_bounded_action else 0.0,
        )

        train_state = TrainState(self.parameters, self.state.moments)
        self._backend: NumbaMlpBackend | TorchBackend
        has_kernel = architecture.is_mlp and self.parameters.is_cpu and self._loss is ppo_loss
        if self._use_kernel and has_kernel:
            self._backend = NumbaMlpBackend(
                self.minibatch_step,
                train_state,
                self._thread_pool,
                sample_count=sequence_count,
                epoch_count=settings.epochs,
            )
        else:
            self._backend = TorchBackend(
                self.minibatch_step, train_state, sequence_indices, self._thread_pool
            )

    @property
    def is_compiled(self) -> bool:
        """Whether the update runs in the compiled kernel."""
        return isinstance(self._backend, NumbaMlpBackend)

    def compute_values(self, features: np.ndarray) -> np.ndarray:
        """Run the compiled critic, which exists only if `is_compiled`.

        Args:
            features: `[members, samples, feature_dim]`, normalized.

        Returns:
            `[members, samples]` values.
        """
        assert isinstance(self._backend, NumbaMlpBackend)
        return self._backend.compute_values(features)

    def update(
        self, packed_batch: Tensor, images: ImageBuffer | None, lr: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Run `algo.epochs` epochs of shuffled minibatches for every member.

        Args:
            packed_batch: A packed `Batch`, `[members, num_envs * horizon, columns]`, env by env.
            images: The images that the batch refers to, if any.
            lr: The learning rate.
            rng: Shuffles each member's samples for each epoch.

        Returns:
            The means of `STATISTIC_NAMES` over the members and the minibatches.
        """
        hyperparams = self._compute_step_hyperparams(lr)
        self.state.step_count += self._steps_per_update
        permutations = rng.permuted(self._unshuffled, axis=2)
        # The moments of dead units decay into denormal numbers, which are slow on many processors.
        torch.set_flush_denormal(True)
        try:
            statistic_sums = self._backend.run_epochs(
                packed_batch, images, permutations, hyperparams, self._get_loss_settings()
            )
        finally:
            torch.set_flush_denormal(False)
        return statistic_sums.sum(0) / (len(statistic_sums) * self._steps_per_update)

    def _compute_step_hyperparams(self, lr: float) -> np.ndarray:
        """Return the update rule's float32 arguments, with a row for each step of this update."""
        step_numbers = self.state.step_count + np.arange(1, self._steps_per_update + 1)
        columns = compute_hyperparams(self._optimizer_settings, lr, step_numbers)
        hyperparams = np.empty((self._steps_per_update, len(columns)), np.float32)
        for index, column in enumerate(columns):
            hyperparams[:, index] = column
        return hyperparams

    def _get_loss_settings(self) -> dict[str, Any]:
        """Return the settings that the loss reads, with the current values of `variables`."""
        loss_settings = dict(self._initial_loss_settings)
        for name, initial_value in self._initial_loss_settings.items():
            if isinstance(initial_value, float):
                # An algorithm may assign a tracked array or tensor with one element.
                loss_settings[name] = np.asarray(self.variables[name], float).item()
        return loss_settings
