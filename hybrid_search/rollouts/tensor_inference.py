"""Policy inference with torch, for a vector env whose observations are on the policy's GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid_search.envs.masks import validate_masks
from hybrid_search.networks.distributions import apply_action_masks, compute_mode
from hybrid_search.networks.torch_network import (
    NetworkInput,
    TorchNetwork,
    get_layer_weights,
    normalize_features,
    normalize_images,
)
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.validation import check_finite, raise_non_finite_action


def _group_envs_by_member(members: np.ndarray, env_counts: np.ndarray) -> np.ndarray:
    """Return the env indices of each distinct member, `[members, max(env_counts)]`.

    A member that has fewer envs than the others repeats its indices.
    """
    group_starts = env_counts.cumsum() - env_counts
    offsets_in_group = np.arange(env_counts.max()) % env_counts[:, None]
    return members.argsort(kind="stable")[group_starts[:, None] + offsets_in_group]


class TensorPolicy:
    """The counterpart of `CpuPolicy` for tensors. It always acts in all envs at once.

    Attributes:
        env_indices: The indices of all envs.
    """

    def __init__(self, policy: PolicyParams, inputs: Any, members: np.ndarray) -> None:
        """Copy the parameters to the device of `inputs`.

        Args:
            policy: The parameters of all members.
            inputs: A `PolicyInput` of tensors, whose current contents each call reads.
            members: The member that acts in each env, `[envs]`. It applies to all calls.
        """
        architecture = policy.architecture
        self._inputs = inputs
        self._device = inputs.features.device
        self._network = TorchNetwork(architecture, self._device)
        self._observation_layout = architecture.observation
        self._action_layout = architecture.action
        self._observation_clip = policy.observation_clip
        self._observation_scaling = self._to_device(policy.observation_scaling)
        self._action_map = self._to_device(policy.mlp.action_map)
        self.env_indices = np.arange(len(inputs.features))

        distinct_members, env_counts = np.unique(members, return_counts=True)
        grouped_env_indices = _group_envs_by_member(members, env_counts)
        _, ungrouping_indices = np.unique(grouped_env_indices, return_index=True)
        self._grouped_env_indices = self._to_device(grouped_env_indices)
        self._ungrouping_indices = self._to_device(ungrouping_indices)

        params = self._to_device(policy.params[distinct_members, : architecture.policy_param_count])
        self._weights = get_layer_weights(architecture, params)
        self._architecture = architecture

    def sample_actions(
        self,
        members: np.ndarray,
        step: int,
        noise: Tensor,
        dist_params: Tensor,
        actions: Tensor,
        env_actions: Tensor,
    ) -> None:
        """Sample an action for every env, as `CpuPolicy.sample_actions` does.

        The argument `members` is ignored in favor of the constructor's.
        """
        architecture = self._architecture
        trunk_output = self._compute_trunk()
        if architecture.has_std_layer:
            outputs, log_std = self._network.compute_gaussian_params(self._weights, trunk_output)
        else:
            outputs = self._compute_dist_params(trunk_output)
            log_std = self._weights[architecture.layout.log_std].bias
        step_dist_params = self._ungroup_outputs(outputs)
        dist_params[:, step] = step_dist_params
        # The noise on logits has the scale exp(0) = 1.
        logit_count = self._action_layout.head_size - self._action_layout.continuous_dim
        noise_scale = torch.nn.functional.pad(log_std, (logit_count, 0)).exp().expand_as(outputs)
        noisy_dist_params = step_dist_params + noise[:, step] * self._ungroup_envs(noise_scale)
        if architecture.has_std_layer:
            noisy_dist_params = noisy_dist_params.tanh()
        actions[:, step] = self._select_actions(noisy_dist_params, env_actions)

    def act_deterministic(
        self, members: np.ndarray, env_indices: np.ndarray, moments: Tensor, env_actions: Tensor
    ) -> None:
        """Compute the mode for every env, as `CpuPolicy.act_deterministic` does for a subset.

        The arguments `members` and `env_indices` are ignored.
        """
        outputs = self._compute_dist_params(self._compute_trunk())
        self._select_actions(self._ungroup_outputs(outputs), env_actions)
        if moments.shape[2]:
            self._accumulate_moments(moments)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)

    def _ungroup_envs(self, grouped_values: Tensor) -> Tensor:
        """Convert `[members, envs_per_member, ...]` to `[envs, ...]`."""
        return grouped_values.flatten(0, 1)[self._ungrouping_indices]

    def _compute_trunk(self) -> Tensor:
        """Return the trunk's output, grouped by member, and advance the hidden state."""
        inputs = self._inputs
        layout = self._observation_layout
        scaling = self._observation_scaling
        env_indices = self._grouped_env_indices
        network_input = NetworkInput(
            features=normalize_features(
                layout, inputs.features[env_indices], scaling, self._observation_clip
            ),
            images=normalize_images(layout, inputs.pixels[env_indices], scaling),
            hidden_state=inputs.hidden_state[env_indices],
        )
        trunk_output = self._network.compute_trunk(self._weights, network_input)
        if inputs.hidden_state.shape[1]:
            inputs.hidden_state[:] = self._ungroup_envs(trunk_output)
        return trunk_output

    def _compute_dist_params(self, trunk_output: Tensor) -> Tensor:
        shared_features = self._network.compute_shared_features(self._weights, trunk_output)
        return self._network.compute_dist_params(self._weights, shared_features)

    def _ungroup_outputs(self, dist_params: Tensor) -> Tensor:
        """Check that the actor's outputs are finite, and return them as `[envs, head_size]`."""
        inputs = self._inputs
        if not (dist_params.isfinite().all() & inputs.features.isfinite().all()):
            check_finite(inputs.pixels.numpy(force=True), "an observation")
            raise_non_finite_action(inputs.features.numpy(force=True))
        return self._ungroup_envs(dist_params)

    def _select_actions(self, dist_params: Tensor, env_actions: Tensor) -> Tensor:
        """Return the masked mode, and write it to `env_actions` scaled and clipped."""
        layout = self._action_layout
        masks = self._inputs.masks
        if layout.is_masked:
            validate_masks(layout, masks.numpy(force=True))
        actions = compute_mode(layout, apply_action_masks(layout, dist_params, masks))
        offset, scale, low, high = self._action_map
        env_actions[:] = (offset + scale * actions).clamp(low, high)
        return actions

    def _accumulate_moments(self, moments: Tensor) -> None:
        features = self._inputs.features.double()
        for moment_index, exponent in enumerate((1, 2)):
            image_means = [
                (self._inputs.pixels[:, image.columns].double() ** exponent)
                .unflatten(1, (-1, len(image.scales)))
                .mean(1)
                for image in self._observation_layout.images
            ]
            moments[:, moment_index] += torch.cat([features**exponent, *image_means], dim=1)
