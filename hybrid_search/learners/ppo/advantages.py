"""Generalized advantage estimation (GAE): turns transitions into the batch that PPO trains on.

The recursion over TD errors is `_kernels.gae.compute_gae`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_search._kernels.constants import RUNNING
from hybrid_search._kernels.gae import compute_gae
from hybrid_search.learners.ppo.batch import Batch, ImageBuffer, group_by_member
from hybrid_search.learners.ppo.buffer import Transitions
from hybrid_search.learners.ppo.critic import CriticEvaluator
from hybrid_search.networks.distributions import apply_action_masks, compute_log_prob
from hybrid_search.networks.torch_network import NetworkInput, TorchNetwork, get_layer_weights
from hybrid_search.rollouts.normalization import normalize_features
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.types import Rollout

MIN_LOG_IMPORTANCE_WEIGHT = -4
"""The lower bound on log(π / π_b). Without it, the probability ratio could overflow."""

_STD_EPSILON = 1e-8
_VARIANCE_EPSILON = 1e-12


class TrainingData(NamedTuple):
    """The input of one PPO update, and its diagnostics.

    Attributes:
        packed_batch: A packed `Batch`, `[members, envs * horizon, columns]`, env by env.
        images: The images that the batch's `image_index` refers to, if the observation has any.
        explained_variance: The fraction of the returns' variance that the critic explains,
            averaged over the members.
        mean_importance_weight: The mean importance weight, or None for on-policy transitions.
    """

    packed_batch: Tensor
    images: ImageBuffer | None
    explained_variance: float
    mean_importance_weight: float | None


def center_by_member(
    values: np.ndarray, importance_weights: np.ndarray, member_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract each member's weighted mean, and multiply by the importance weights.

    Args:
        values: `[members * envs, horizon]`.
        importance_weights: The same shape.
        member_count: The number of members.

    Returns:
        The `[members, samples]` weighted deviations, and their `[members, 1]` mean square.
    """
    values = values.reshape(member_count, -1)
    weights = importance_weights.reshape(member_count, -1)
    mean = (weights * values).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
    deviations = weights * (values - mean)
    variance = (deviations * deviations).sum(1, keepdims=True) / values.shape[1]
    return deviations, variance


def _compute_episode_continues(done_flags: np.ndarray) -> np.ndarray:
    """Return 0 for each step that follows the end of an episode in the rollout, and otherwise 1."""
    episode_continues = np.ones(done_flags.shape, np.float32)
    episode_continues[:, 1:] = done_flags[:, :-1] == RUNNING
    return episode_continues


def _compute_image_indices(env_count: int, horizon: int) -> np.ndarray:
    """Return each step's row in the flattened `[envs, horizon + 1]` observations."""
    return np.arange(env_count)[:, None] * (horizon + 1) + np.arange(horizon)


class AdvantageEstimator:
    """Computes values, importance weights, GAE advantages and returns for every member.

    Args:
        network: The network.
        parameters: The `[members, P]` tensor whose current values each call uses.
        critic: Evaluates the critic with those parameters.
        normalize_observations: Whether the policy standardizes its features.
    """

    def __init__(
        self,
        network: TorchNetwork,
        parameters: Tensor,
        critic: CriticEvaluator,
        *,
        normalize_observations: bool,
    ) -> None:
        self._network = network
        self._weights = get_layer_weights(network.architecture, parameters)
        self._member_count = len(parameters)
        self._device = parameters.device
        self._critic = critic
        self._normalize_observations = normalize_observations

    def compute_behaviour_log_prob(self, rollout: Rollout) -> np.ndarray:
        """Return the `[envs, horizon]` log-probabilities of a rollout's actions.

        Call it before the next update, because it reads the current standard deviations.
        """
        log_prob = self._compute_log_prob(
            self._to_tensor(rollout.dist_params),
            self._to_tensor(rollout.inputs.masks[:, :-1]),
            self._to_tensor(rollout.actions),
        )
        return log_prob.cpu().numpy().reshape(rollout.rewards.shape)

    def compute_advantages(
        self,
        transitions: Transitions,
        policy_params: PolicyParams,
        gamma: float,
        gae_lambda: float,
        *,
        is_on_policy: bool,
    ) -> TrainingData:
        """Compute GAE advantages and value targets, and pack them with the transitions.

        With the importance weight c and the advantage A of `compute_gae`, the value target is
        V + c A. The batch's advantage is c (A − mean), divided by the member's standard deviation.

        Args:
            transitions: `[members * envs, horizon, ...]`, with rewards already normalized.
            policy_params: The source of the observation scaling.
            gamma: The discount factor.
            gae_lambda: GAE's λ.
            is_on_policy: Whether the current parameters sampled every action, so that c is 1.
        """
        inputs = transitions.inputs
        env_count, horizon = transitions.rewards.shape
        all_features = np.concatenate([inputs.features, transitions.final_inputs.features], axis=1)
        if self._normalize_observations:
            all_features = normalize_features(all_features, policy_params)
        scaling = policy_params.observation_scaling
        self._critic.initialize_bias(transitions, gamma)
        all_values = self._critic.compute_values(transitions, all_features, scaling)

        features = self._to_tensor(all_features[:, :horizon])
        actions = self._to_tensor(transitions.actions)
        masks = self._to_tensor(inputs.masks[:, :horizon].astype(np.float32))
        hidden_state = self._to_tensor(inputs.hidden_state[:, :horizon])
        old_log_prob = self._to_tensor(transitions.behaviour_log_prob)
        importance_weights = np.ones_like(transitions.rewards)
        if not is_on_policy:
            old_log_prob, weight_tensor = self._compute_importance_weights(
                NetworkInput(features, (), hidden_state), masks, actions, old_log_prob
            )
            importance_weights[:] = weight_tensor.cpu().numpy().reshape(env_count, horizon)

        advantages = np.empty_like(transitions.rewards)
        compute_gae(
            transitions.rewards,
            transitions.done_flags,
            all_values,
            gamma,
            gae_lambda,
            importance_weights,
            advantages,
        )
        values = all_values[:, :horizon]
        returns = importance_weights * advantages + values

        deviations, advantage_variance = center_by_member(
            advantages, importance_weights, self._member_count
        )
        _, return_variance = center_by_member(returns, importance_weights, self._member_count)
        # This is 1 - Var(R - V) / Var(R), where R - V is the weighted advantage.
        explained_variances = 1 - advantage_variance / (return_variance + _VARIANCE_EPSILON)
        # An overflow in float32 is reported later, as a loss that is not finite.
        with np.errstate(over="ignore"):
            batch = Batch(
                features=features,
                actions=actions,
                masks=masks,
                hidden_state=hidden_state,
                log_probability=old_log_prob,
                advantages=self._to_column(
                    deviations / (np.sqrt(advantage_variance) + _STD_EPSILON)
                ),
                returns=self._to_column(returns),
                values=self._to_column(values),
                episode_continues=self._to_column(
                    _compute_episode_continues(transitions.done_flags)
                ),
                image_index=self._to_column(_compute_image_indices(env_count, horizon)),
            )
        return TrainingData(
            packed_batch=batch.pack(),
            images=self._create_image_buffer(inputs.pixels, scaling),
            explained_variance=float(explained_variances.sum()) / self._member_count,
            mean_importance_weight=None if is_on_policy else float(importance_weights.mean()),
        )

    def _compute_importance_weights(
        self, inputs: NetworkInput, masks: Tensor, actions: Tensor, behaviour_log_prob: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Evaluate the current policy on actions that another policy may have sampled.

        Returns:
            The `[members, samples]` log-probabilities under the current policy, around which PPO
            clips its ratio (Hilton et al., 2022), and the importance weights min(1, π / π_b), where
            π_b is the behaviour policy.
        """
        network = self._network
        trunk_output = network.compute_trunk(self._weights, inputs)
        shared_features = network.compute_shared_features(self._weights, trunk_output)
        dist_params = network.compute_dist_params(self._weights, shared_features)
        log_prob = self._compute_log_prob(dist_params, masks, actions)
        log_prob = log_prob.maximum(behaviour_log_prob + MIN_LOG_IMPORTANCE_WEIGHT)
        return log_prob, (log_prob - behaviour_log_prob).clamp(max=0).exp()

    def _compute_log_prob(self, dist_params: Tensor, masks: Tensor, actions: Tensor) -> Tensor:
        architecture = self._network.architecture
        dist_params = apply_action_masks(architecture.action, dist_params, masks)
        log_std = self._weights[architecture.layout.log_std].bias
        return compute_log_prob(architecture.action, dist_params, log_std, actions)

    def _create_image_buffer(self, pixels: np.ndarray, scaling: np.ndarray) -> ImageBuffer | None:
        if not self._network.architecture.observation.images:
            return None
        return ImageBuffer(
            pixels=torch.from_numpy(pixels).to(self._device).flatten(0, 1),
            scaling=torch.from_numpy(scaling).to(self._device),
        )

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return group_by_member(array, self._member_count, self._device)

    def _to_column(self, array: np.ndarray) -> Tensor:
        """Convert one number per step to a float32 `[members, samples]` tensor."""
        return self._to_tensor(array.astype(np.float32))
