"""Fits the actor to the teacher's actions, and the critic to the returns of the same steps."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_search._kernels.gae import compute_gae
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.errors import DivergenceError
from hybrid_search.learners.cloning.collector import Demonstrations
from hybrid_search.learners.optimizers import OptimizerState, compute_hyperparams, compute_update
from hybrid_search.learners.ppo.normalization import compute_return_stats
from hybrid_search.networks.distributions import (
    apply_action_masks,
    compute_entropy,
    compute_log_prob,
    compute_mode,
)
from hybrid_search.networks.torch_network import (
    NetworkInput,
    create_zeros,
    get_layer_weights,
    normalize_images,
)
from hybrid_search.rollouts.normalization import normalize_features
from hybrid_search.rollouts.types import RUNNING, TERMINATED, TRUNCATED
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.cloning import CloningSettings
from hybrid_search.settings.optimizer import AdamSettings

_BATCH_SIZE = 128
_VALUE_COEF = 0.5
_GAE_LAMBDA = 0.9
"""Below 1, so that the critic's targets depend little on the actions of earlier, worse clones."""


class _Dataset(NamedTuple):
    """Demonstrations as `[steps, ...]` tensors. The features are normalized, and the pixels raw."""

    features: Tensor
    pixels: Tensor
    masks: Tensor
    labels: Tensor
    is_label_valid: Tensor
    episode_continues: Tensor
    hidden_state: Tensor
    returns: Tensor
    observation_scaling: Tensor


class CloneTrainer:
    """Minimizes the negative log-likelihood of the teacher's actions, plus a value error.

    Unbounded actions and raw returns can have any magnitude. Each error is therefore divided by the
    scale of its targets, and the learning rate of its output weights is multiplied by that scale.

    Args:
        context: The run's network and observation scaling.
        settings: The cloning settings.
        params: The `[1, P]` parameters, which `fit_network` updates in place.
        gamma: The critic's discount factor, or None to leave the critic unchanged. The critic
            predicts returns in the env's own units.
        bptt_length: The consecutive steps in a training sequence, or 1 without a GRU.
        rng: The source of the minibatches.
    """

    def __init__(
        self,
        context: RunContext,
        settings: CloningSettings,
        params: Tensor,
        *,
        gamma: float | None,
        bptt_length: int,
        rng: np.random.Generator,
    ) -> None:
        self._context = context
        self._network = context.network
        self._architecture = context.architecture
        self._settings = settings
        self._params = params
        self._weights = get_layer_weights(context.architecture, params)
        self._gamma = gamma
        self._bptt_length = bptt_length
        self._rng = rng
        self._adam = AdamSettings(name="adam", lr=settings.lr, beta1=0.9, beta2=0.99, eps=1e-8)
        self._optimizer_state = OptimizerState("adam", 1, params.shape[1], params.device)

    def fit_network(self, demonstrations: Demonstrations) -> None:
        """Take the gradient steps of one round, while the learning rate decays linearly to 0.

        Raises:
            DivergenceError: If the weights do not stay finite.
        """
        dataset = self._create_dataset(demonstrations)
        action_scales = self._compute_action_scales(dataset.labels)
        value_scale = self._compute_value_scale(demonstrations)
        lr_factors = self._compute_lr_factors(action_scales, value_scale)
        log_std = (self._settings.action_std * action_scales).log()
        if self._gamma is not None and not self._optimizer_state.step_count:
            self._initialize_critic_output(demonstrations, self._gamma)
        self._update_targets(dataset, demonstrations)

        state = self._optimizer_state
        update_count = self._settings.updates_per_round
        for update_index in range(update_count):
            # Batch norm's statistics stay fixed in the second half, so that the weights suit them.
            if self._architecture.batch_norm_slices and update_index < update_count / 2:
                inputs = self._create_network_input(dataset, self._sample_rows(dataset))
                self._network.update_batch_norm(self._weights, inputs)
            params = self._params.detach().requires_grad_()
            loss = self._compute_loss(params, dataset, log_std, value_scale)
            (gradient,) = torch.autograd.grad(loss, params)
            state.step_count += 1
            lr = self._settings.lr * (1 - update_index / update_count)
            hyperparams = compute_hyperparams(self._adam, lr, state.step_count)
            self._params -= lr_factors * compute_update(
                "adam", gradient, state.moments, hyperparams
            )
        if not self._params.isfinite().all():
            raise DivergenceError(
                f"the clone's weights are not finite. Lower cloning.lr={self._settings.lr}"
            )

    def compute_action_error(self, demonstrations: Demonstrations, first_step: int) -> float:
        """Return the error of the clone's most likely actions, from `first_step` on.

        It is relative to the error of the teacher's own actions in a random order, and infinite if
        those are all equal.
        """
        layout = self._architecture.action
        dataset = self._create_dataset(demonstrations)
        dist_param_chunks = [
            self._network.compute_dist_params(self._weights, shared_features)[0]
            for _, shared_features in self._iter_forward_passes(dataset)
        ]
        dist_params = apply_action_masks(layout, torch.cat(dist_param_chunks), dataset.masks)
        actions = compute_mode(layout, dist_params)
        shuffled_labels = dataset.labels[torch.from_numpy(self._rng.permutation(len(actions)))]
        errors = _compute_action_distances(layout, actions, dataset.labels)
        baseline = _compute_action_distances(layout, shuffled_labels, dataset.labels).mean().item()
        mean_error = (errors * dataset.is_label_valid)[first_step:].mean().item()
        return mean_error / baseline if baseline else math.inf

    def _create_dataset(self, demonstrations: Demonstrations) -> _Dataset:
        """Convert the demonstrations. `_update_targets` fills the hidden states and the returns."""
        device = self._params.device
        policy = self._context.get_policy_params(self._params)
        inputs = demonstrations.inputs
        step_count = len(demonstrations.rewards)
        episode_continues = np.zeros(step_count, np.float32)
        episode_continues[1:] = demonstrations.done_flags[:-1] == RUNNING

        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        return _Dataset(
            features=to_tensor(normalize_features(inputs.features, policy)),
            pixels=to_tensor(inputs.pixels),
            masks=to_tensor(inputs.masks),
            labels=to_tensor(demonstrations.labels),
            is_label_valid=to_tensor(demonstrations.is_label_valid),
            episode_continues=to_tensor(episode_continues),
            hidden_state=create_zeros(
                step_count + 1, self._architecture.gru_hidden_size, device=device
            ),
            returns=create_zeros(step_count, device=device),
            observation_scaling=to_tensor(policy.observation_scaling),
        )

    def _compute_action_scales(self, labels: Tensor) -> Tensor:
        """Return the root mean square of each continuous action, which is 1 for a bounded one."""
        layout = self._architecture.action
        continuous_labels = labels[:, layout.size - layout.continuous_dim :]
        return continuous_labels.square().mean(0).sqrt().clamp(min=1)

    def _compute_value_scale(self, demonstrations: Demonstrations) -> float:
        """Return the standard deviation of the discounted return, or 1 if no critic is fitted."""
        if self._gamma is None:
            return 1.0
        return_stats = compute_return_stats(
            demonstrations.rewards[None], demonstrations.done_flags[None], self._gamma
        )
        _, inv_std = return_stats.scaling
        return 1 / inv_std.item()

    def _compute_lr_factors(self, action_scales: Tensor, value_scale: float) -> Tensor:
        """Return `[1, P]` factors on the learning rate, which are 1 except in the output layers."""
        architecture = self._architecture
        lr_factors = torch.ones_like(self._params)
        layer_factors = get_layer_weights(architecture, lr_factors)
        first_mean_index = architecture.action.head_size - architecture.action.continuous_dim
        for factors in layer_factors[architecture.layout.actor[-1]]:
            factors[..., first_mean_index:] = action_scales
        if architecture.has_critic:
            for factors in layer_factors[architecture.layout.critic[-1]]:
                factors.fill_(value_scale)
        return lr_factors

    def _initialize_critic_output(self, demonstrations: Demonstrations, gamma: float) -> None:
        """Start the critic, and so its bootstrapping, at the constant with no mean TD error."""
        output_layer = self._weights[self._architecture.layout.critic[-1]]
        mean_discount = gamma * (demonstrations.done_flags != TERMINATED).mean()
        output_layer.weight.zero_()
        if mean_discount < 1:
            output_layer.bias.fill_(float(demonstrations.rewards.mean() / (1 - mean_discount)))

    def _iter_forward_passes(self, dataset: _Dataset) -> Iterator[tuple[NetworkInput, Tensor]]:
        """Yield the inputs and shared features of all steps in chunks, and store hidden states."""
        all_rows = torch.arange(len(dataset.labels), device=self._params.device)
        for rows in all_rows.split(_BATCH_SIZE):
            inputs = self._create_network_input(dataset, rows[None])
            trunk_output = self._network.compute_trunk(self._weights, inputs)
            if self._architecture.gru_hidden_size:
                dataset.hidden_state[rows + 1] = trunk_output[0]
            yield inputs, self._network.compute_shared_features(self._weights, trunk_output)

    def _update_targets(self, dataset: _Dataset, demonstrations: Demonstrations) -> None:
        """Recompute the dataset's hidden states and λ-returns with the current parameters."""
        value_chunks = []
        for inputs, shared_features in self._iter_forward_passes(dataset):
            if self._gamma is not None:
                values = self._network.compute_values(self._weights, inputs, shared_features)
                value_chunks.append(values.cpu().numpy())
        if self._gamma is not None:
            returns = _compute_lambda_returns(demonstrations, np.hstack(value_chunks), self._gamma)
            dataset.returns.copy_(torch.from_numpy(returns))

    def _sample_rows(self, dataset: _Dataset) -> Tensor:
        """Return the `[sequences, bptt_length]` rows of a minibatch, which wrap around the end."""
        step_count = len(dataset.labels)
        sequence_count = max(_BATCH_SIZE // self._bptt_length, 1)
        first_rows = self._rng.integers(step_count, size=(sequence_count, 1))
        rows = (first_rows + np.arange(self._bptt_length)) % step_count
        return torch.from_numpy(rows).to(self._params.device)

    def _create_network_input(self, dataset: _Dataset, sequence_rows: Tensor) -> NetworkInput:
        """Gather `[sequences, time]` rows as the batch of a single member."""
        layout = self._architecture.observation
        rows = sequence_rows.reshape(1, -1)
        images = []
        if layout.images:
            images = normalize_images(layout, dataset.pixels[rows], dataset.observation_scaling)
        episode_continues = None
        if self._architecture.gru_hidden_size:
            episode_continues = dataset.episode_continues[sequence_rows][None]
        return NetworkInput(
            dataset.features[rows], images, dataset.hidden_state[rows], episode_continues
        )

    def _compute_loss(
        self, params: Tensor, dataset: _Dataset, log_std: Tensor, value_scale: float
    ) -> Tensor:
        """Return the mean loss of a new minibatch."""
        network = self._network
        layout = self._architecture.action
        weights = get_layer_weights(self._architecture, params)
        sequence_rows = self._sample_rows(dataset)
        rows = sequence_rows.reshape(1, -1)
        inputs = self._create_network_input(dataset, sequence_rows)
        trunk_output = network.compute_trunk(weights, inputs)
        shared_features = network.compute_shared_features(weights, trunk_output)
        dist_params = network.compute_dist_params(weights, shared_features)
        dist_params = apply_action_masks(layout, dist_params, dataset.masks[rows])

        log_prob = compute_log_prob(layout, dist_params, log_std, dataset.labels[rows])
        losses = -torch.where(dataset.is_label_valid[rows], log_prob, 0)
        losses = losses - self._settings.entropy_coef * compute_entropy(
            layout, dist_params, log_std
        )
        if self._gamma is not None:
            values = network.compute_values(weights, inputs, shared_features)
            value_errors = (values - dataset.returns[rows]) / value_scale
            losses = losses + _VALUE_COEF * value_errors.square()
        return losses.mean()


def _compute_action_distances(layout: ActionLayout, actions: Tensor, labels: Tensor) -> Tensor:
    """Return, per row, the number of unequal discrete components plus the squared error."""
    distances = (actions - labels).square()
    distances[:, : layout.size - layout.continuous_dim].clamp_(max=1)
    return distances.sum(1)


def _compute_lambda_returns(
    demonstrations: Demonstrations, values: np.ndarray, gamma: float
) -> np.ndarray:
    """Return the critic's `[steps]` targets, given its `[1, steps]` values.

    The observation after a truncation or after the last step is not stored, so the value of the
    preceding observation is bootstrapped from instead.
    """
    rewards = demonstrations.rewards[None]
    done_flags = demonstrations.done_flags[None]
    all_values = np.hstack([values, values[:, -1:], values[done_flags == TRUNCATED][None]])
    advantages = np.empty_like(rewards)
    compute_gae(
        rewards, done_flags, all_values, gamma, _GAE_LAMBDA, np.ones_like(rewards), advantages
    )
    return (advantages + values)[0]
