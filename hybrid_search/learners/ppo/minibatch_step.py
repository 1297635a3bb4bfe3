"""One PPO optimizer step in torch for every member: loss, autograd, gradient clipping, update."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid_search.learners.optimizers import compute_update
from hybrid_search.learners.ppo.batch import Batch, ImageBuffer
from hybrid_search.learners.ppo.loss import LossFunction, PolicyOutput, compute_statistics
from hybrid_search.networks import distributions
from hybrid_search.networks.torch_network import (
    LayerWeights,
    NetworkInput,
    TorchNetwork,
    get_layer_weights,
    group_by_layer,
    normalize_images,
    split_params,
    squash_means,
)

_NORM_EPSILON = 1e-6
"""As in `torch.nn.utils.clip_grad_norm_`."""


class Minibatch(NamedTuple):
    """The samples of one optimizer step.

    Attributes:
        packed_samples: `[members, batch, columns]` rows of a packed `Batch`.
        sample_weights: `[batch]`: each sample's weight in the mean. Padding has the weight 0.
        images: The images that the samples refer to, if the observation has any.
    """

    packed_samples: Tensor
    sample_weights: Tensor
    images: ImageBuffer | None


class StepCoefficients(NamedTuple):
    """The numbers that control one optimizer step. Floats are scalar tensors on the device.

    Attributes:
        loss_settings: The settings that the loss reads.
        max_grad_norm: The norm to which each member's gradient is clipped, or None.
        hyperparams: The arguments of the optimizer's update rule.
    """

    loss_settings: SimpleNamespace
    max_grad_norm: Tensor | None
    hyperparams: Sequence[Tensor]


class TrainState(NamedTuple):
    """The `[members, P]` tensors that an optimizer step changes in place."""

    params: Tensor
    moments: Sequence[Tensor]

    def select_members(self, members: slice) -> TrainState:
        """Return views of a range of members."""
        return TrainState(self.params[members], [moment[members] for moment in self.moments])

    def select_columns(self, columns: slice) -> TrainState:
        """Return views of a range of parameters."""
        return TrainState(self.params[:, columns], [moment[:, columns] for moment in self.moments])


class MinibatchGradient(NamedTuple):
    """The result of differentiating the loss on some samples.

    Attributes:
        parts: `[members, size]` tensors, whose concatenation is the `[members, P]` gradient.
        statistics: `[members, len(STATISTIC_NAMES)]` weighted sums over the samples.
    """

    parts: list[Tensor]
    statistics: Tensor


def compute_clip_factor(squared_norm: Tensor, max_grad_norm: Tensor) -> Tensor:
    """Return the `[members, 1]` factors that clip gradients with these squared norms."""
    return (max_grad_norm / (squared_norm.sqrt() + _NORM_EPSILON)).clamp(max=1)


@dataclass(frozen=True, kw_only=True)
class PpoMinibatchStep:
    """The definition of one optimizer step, which is constant during a run.

    Attributes:
        network: The network.
        batch_size: The samples in a minibatch, a multiple of `sequence_length`.
        sequence_length: A minibatch consists of sequences of this many consecutive steps.
        optimizer_name: `adam`, `rmsprop` or `sgd`.
        max_grad_norm: The norm to which each member's gradient is clipped, or None.
        loss: The per-sample loss.
        bound_coef: The weight of the penalty on out-of-bounds action means, or 0 for none.
    """

    network: TorchNetwork
    batch_size: int
    sequence_length: int
    optimizer_name: str
    max_grad_norm: float | None
    loss: LossFunction
    bound_coef: float

    def update_params(
        self, state: TrainState, minibatch: Minibatch, coefficients: StepCoefficients
    ) -> Tensor:
        """Take one optimizer step, which changes `state` in place.

        Returns:
            The minibatch means of `STATISTIC_NAMES`, with a row per member.
        """
        result = self.compute_gradient(state.params, minibatch, coefficients.loss_settings)
        gradient = torch.cat(result.parts, dim=1)
        if coefficients.max_grad_norm is not None:
            squared_norm = gradient.square().sum(1, keepdim=True)
            gradient = gradient * compute_clip_factor(squared_norm, coefficients.max_grad_norm)
        self.apply_gradient(state, gradient, coefficients.hyperparams)
        return result.statistics

    def compute_gradient(
        self, params: Tensor, minibatch: Minibatch, loss_settings: SimpleNamespace
    ) -> MinibatchGradient:
        """Differentiate the weighted sum of the samples' losses by the `[members, P]` `params`."""
        architecture = self.network.architecture
        batch = Batch.from_packed(architecture, minibatch.packed_samples)
        inputs = self._create_network_input(batch, minibatch.images)
        leaves = [tensor.detach().requires_grad_() for tensor in split_params(architecture, params)]
        weights = group_by_layer(architecture, leaves)

        with torch.enable_grad():
            output = self._evaluate_actions(weights, inputs, batch)
            losses = self.loss(batch, output, loss_settings)
            if self.bound_coef:
                bounds_loss = distributions.compute_bounds_loss(architecture.action, output.head)
                losses = losses + self.bound_coef * bounds_loss
            # A mean within each member and a sum across members keeps their gradients independent.
            total_loss = (losses * minibatch.sample_weights).sum()
            nonempty_leaves = [leaf for leaf in leaves if leaf.numel()]
            gradients = torch.autograd.grad(total_loss, nonempty_leaves, materialize_grads=True)

        with torch.no_grad():
            statistics = [
                (values * minibatch.sample_weights).sum(1)
                for values in compute_statistics(batch, output, loss_settings.clip)
            ]
            parts = [gradient.flatten(1) for gradient in gradients]
            return MinibatchGradient(parts, torch.stack(statistics, 1))

    def apply_gradient(
        self, state: TrainState, gradient: Tensor, hyperparams: Sequence[Tensor]
    ) -> None:
        """Update `state` in place from a gradient of the same shape as its parameters."""
        state.params.sub_(compute_update(self.optimizer_name, gradient, state.moments, hyperparams))

    def update_batch_norm(self, params: Tensor, minibatch: Minibatch) -> None:
        """Update the running statistics in the `[members, P]` `params` from one minibatch."""
        architecture = self.network.architecture
        batch = Batch.from_packed(architecture, minibatch.packed_samples)
        inputs = self._create_network_input(batch, minibatch.images)
        self.network.update_batch_norm(get_layer_weights(architecture, params), inputs)

    def _create_network_input(self, batch: Batch, image_buffer: ImageBuffer | None) -> NetworkInput:
        """Gather and normalize the batch's images, and mark its sequences for a GRU."""
        architecture = self.network.architecture
        images: Sequence[Tensor] = ()
        if image_buffer is not None:
            pixels = image_buffer.pixels.index_select(0, batch.image_index.flatten().long())
            pixels = pixels.unflatten(0, batch.image_index.shape)
            images = normalize_images(architecture.observation, pixels, image_buffer.scaling)
        episode_continues = None
        if architecture.gru_hidden_size:
            episode_continues = batch.episode_continues.unflatten(1, (-1, self.sequence_length))
        return NetworkInput(batch.features, images, batch.hidden_state, episode_continues)

    def _evaluate_actions(
        self, weights: LayerWeights, inputs: NetworkInput, batch: Batch
    ) -> PolicyOutput:
        """Run the actor and the critic, and evaluate the batch's actions under the policy."""
        network = self.network
        architecture = network.architecture
        action_layout = architecture.action
        trunk_output = network.compute_trunk(weights, inputs)
        shared_features = network.compute_shared_features(weights, trunk_output)
        raw_dist_params = network.compute_raw_dist_params(weights, shared_features)
        value = network.compute_values(weights, inputs, shared_features)

        dist_params = squash_means(architecture, raw_dist_params)
        dist_params = distributions.apply_action_masks(action_layout, dist_params, batch.masks)
        log_std = weights[architecture.layout.log_std].bias
        log_prob = distributions.compute_log_prob(
            action_layout, dist_params, log_std, batch.actions
        )
        return PolicyOutput(
            log_probability=log_prob,
            ratio=(log_prob - batch.log_probability).exp(),
            entropy=distributions.compute_entropy(action_layout, dist_params, log_std),
            value=value,
            head=dist_params,
        )
