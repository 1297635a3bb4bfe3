"""One SAC update in plain torch: the reference, and the path for any network and device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_search.learners.optimizers import compute_update
from hybrid_search.learners.sac.critic import (
    CriticLayout,
    compute_critic_outputs,
    compute_q_values,
)
from hybrid_search.learners.sac.loss import (
    compute_critic_loss,
    compute_critic_target,
    sample_squashed_gaussian,
)
from hybrid_search.learners.sac.types import (
    ACTOR_STATISTIC_NAMES,
    CRITIC_STATISTIC_NAMES,
    SacState,
    TrainableVector,
    UpdateInputs,
)
from hybrid_search.networks.torch_network import (
    LayerWeights,
    NetworkInput,
    TorchNetwork,
    create_zeros,
    get_layer_weights,
    normalize_images,
)


class Minibatch(NamedTuple):
    """The tensors of one update. `replay.buffer.Transitions` describes them."""

    observations: NetworkInput
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_observations: NetworkInput


class TorchBackend:
    """Runs SAC's updates with autograd.

    Args:
        state: The parameters and moments, which the updates change in place.
        network: The actor's network.
        critic_layout: The critics' layout.
        optimizer_name: `adam`, `rmsprop` or `sgd`.
        tau: The rate at which the target critics follow the critics.
    """

    def __init__(
        self,
        state: SacState,
        network: TorchNetwork,
        critic_layout: CriticLayout,
        *,
        optimizer_name: str,
        tau: float,
    ) -> None:
        self._state = state
        self._network = network
        self._architecture = network.architecture
        self._critic_layout = critic_layout
        self._optimizer_name = optimizer_name
        self._tau = tau
        self._device = state.actor.params.device

    def run_updates(self, inputs: UpdateInputs) -> np.ndarray:
        """Run the updates in order, and return the sums of `STATISTIC_NAMES` over them."""
        critic_sums = create_zeros(len(CRITIC_STATISTIC_NAMES), device=self._device)
        actor_sums = create_zeros(len(ACTOR_STATISTIC_NAMES), device=self._device)
        scaling = self._to_device(inputs.observation_scaling)
        transitions = zip(*map(self._to_device, inputs.transitions), strict=True)
        next_action_noise = self._to_device(inputs.next_action_noise)
        critic_hyperparams = self._to_device(inputs.critic_hyperparams)
        action_noise = iter(self._to_device(inputs.action_noise))
        actor_hyperparams = iter(self._to_device(inputs.actor_hyperparams))

        for index, tensors in enumerate(transitions):
            minibatch = self.create_minibatch(tensors, scaling)
            critic_sums += self.update_critics(
                minibatch, next_action_noise[index], critic_hyperparams[index]
            )
            if inputs.is_actor_update[index]:
                actor_sums += self.update_actor(
                    minibatch, next(action_noise), next(actor_hyperparams), inputs.target_entropy
                )
        return torch.cat([critic_sums, actor_sums]).cpu().numpy()

    def create_minibatch(self, tensors: Sequence[Tensor], scaling: Tensor) -> Minibatch:
        """Convert the `[batch, ...]` fields of `Transitions` to the networks' inputs."""
        features, pixels, actions, rewards, discounts, next_features, next_pixels = tensors
        return Minibatch(
            observations=self._create_network_input(features, pixels, scaling),
            actions=actions,
            rewards=rewards,
            discounts=discounts,
            next_observations=self._create_network_input(next_features, next_pixels, scaling),
        )

    def update_critics(self, minibatch: Minibatch, noise: Tensor, hyperparams: Tensor) -> Tensor:
        """Step the critics and then their targets, and return `CRITIC_STATISTIC_NAMES`."""
        state = self._state
        layout = self._critic_layout
        self._update_batch_norm(state.critics.params, minibatch.observations)
        with torch.no_grad():
            next_actions, next_log_prob = self._sample_actions(
                state.actor.params, minibatch.next_observations, noise
            )
            next_outputs = self._run_critics(
                state.target_critics, minibatch.next_observations, next_actions
            )
            entropy_bonus = -state.log_temperature.params[0].exp() * next_log_prob
            soft_rewards = minibatch.rewards + minibatch.discounts * entropy_bonus
            target = compute_critic_target(layout, next_outputs, soft_rewards, minibatch.discounts)

        params = state.critics.params.detach().requires_grad_()
        outputs = self._run_critics(params, minibatch.observations, minibatch.actions)
        loss = compute_critic_loss(layout, outputs, target)
        (gradient,) = torch.autograd.grad(loss, params)
        self._apply_gradient(state.critics, gradient, hyperparams)
        state.target_critics.lerp_(state.critics.params, self._tau)
        return torch.stack([loss.detach(), compute_q_values(layout, outputs.detach()).mean()])

    def update_actor(
        self,
        minibatch: Minibatch,
        noise: Tensor,
        hyperparams: Tensor,
        target_entropy: float | Tensor,
    ) -> Tensor:
        """Step the actor and the temperature, and return `ACTOR_STATISTIC_NAMES`."""
        state = self._state
        self._update_batch_norm(state.actor.params, minibatch.observations)
        params = state.actor.params.detach().requires_grad_()
        actions, log_prob = self._sample_actions(params, minibatch.observations, noise)
        outputs = self._run_critics(state.critics.params, minibatch.observations, actions)
        lower_values = compute_q_values(self._critic_layout, outputs).min(0).values
        loss = (state.log_temperature.params[0].exp() * log_prob - lower_values).mean()
        (gradient,) = torch.autograd.grad(loss, params)
        self._apply_gradient(state.actor, gradient, hyperparams)

        # The temperature's loss is log α × (entropy − target entropy).
        entropy = -log_prob.detach().mean()
        temperature_gradient = (entropy - target_entropy).view(1, 1)
        self._apply_gradient(state.log_temperature, temperature_gradient, hyperparams)
        return torch.stack([loss.detach(), entropy])

    def _sample_actions(
        self, actor_params: Tensor, observations: NetworkInput, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `[batch, action_size]` actions and their `[batch]` log-probabilities."""
        weights = get_layer_weights(self._architecture, actor_params)
        trunk_output = self._network.compute_trunk(weights, observations)
        mean, log_std = self._network.compute_gaussian_params(weights, trunk_output)
        return sample_squashed_gaussian(mean[0], log_std[0], noise)

    def _run_critics(self, params: Tensor, observations: NetworkInput, actions: Tensor) -> Tensor:
        """Return the `[2, batch, outputs]` outputs of the critics, or of their targets."""
        features = observations.features
        if not self._architecture.is_mlp:
            features = self._network.compute_trunk(self._get_trunk_weights(params), observations)
        return compute_critic_outputs(self._critic_layout, params, features[0], actions)

    def _get_trunk_weights(self, params: Tensor) -> LayerWeights:
        """Return views of the trunk's layers, with which the actor and the critics both start."""
        trunk_params = params[:, : self._critic_layout.trunk_param_count]
        return get_layer_weights(self._architecture, trunk_params)

    def _update_batch_norm(self, params: Tensor, observations: NetworkInput) -> None:
        if self._architecture.batch_norm_slices:
            self._network.update_batch_norm(self._get_trunk_weights(params), observations)

    def _apply_gradient(
        self, vector: TrainableVector, gradient: Tensor, hyperparams: Tensor
    ) -> None:
        moments = vector.optimizer.moments
        vector.params -= compute_update(
            self._optimizer_name, gradient, moments, hyperparams.unbind()
        )

    def _create_network_input(
        self, features: Tensor, pixels: Tensor, scaling: Tensor
    ) -> NetworkInput:
        """Add the member axis. SAC has no GRU, so the hidden state is empty."""
        images = normalize_images(self._architecture.observation, pixels[None], scaling)
        return NetworkInput(features[None], images, hidden_state=features[None, :, :0])

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
