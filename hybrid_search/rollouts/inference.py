"""Policy inference on the CPU, for any network."""

from typing import NoReturn

import numpy as np

from hybrid_search._kernels import inference as inference_kernels
from hybrid_search.envs.masks import validate_masks
from hybrid_search.envs.observations import PolicyInput, compute_image_moments
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.trunk import Trunk
from hybrid_search.rollouts.validation import check_finite, raise_non_finite_action


class CpuPolicy:
    """Computes a population's actions from a buffer of inputs that has one row for each env.

    Each row is computed separately, so an action never depends on the rest of the batch. Every call
    advances `inputs.hidden_state` by one step.

    Attributes:
        env_indices: The indices of all rows.
        empty_moments: The `moments` argument that turns off the recording of moments.
    """

    def __init__(self, policy: PolicyParams, inputs: PolicyInput) -> None:
        """Bind `policy` to the buffer `inputs`, whose current contents each call reads."""
        self._architecture = policy.architecture
        self._mlp = policy.mlp
        self._inputs = inputs
        self._trunk = None if policy.architecture.is_mlp else Trunk(policy, inputs)
        self._mlp_inputs = self._trunk.outputs if self._trunk else inputs.features
        self._scratch = policy.mlp.create_scratch()
        self.env_indices = np.arange(len(inputs.features))
        self.empty_moments = np.zeros((len(self.env_indices), 2, 0))

    def sample_actions(
        self,
        members: np.ndarray,
        step: int,
        noise: np.ndarray,
        dist_params: np.ndarray,
        actions: np.ndarray,
        env_actions: np.ndarray,
    ) -> None:
        """Sample an action for every env.

        Args:
            members: The member that acts in each env, `[envs]`.
            step: The index into the time axis of `noise`, `dist_params` and `actions`.
            noise: The exploration noise, `[envs, horizon, head_size]`.
            dist_params: Receives the distribution parameters, `[envs, horizon, head_size]`.
            actions: Receives the sampled actions, `[envs, horizon, action_size]`.
            env_actions: Receives the actions scaled and clipped for the env,
                `[envs, action_size]`.

        Raises:
            DivergenceError: If an observation or the policy's output is not finite.
            EnvError: If an action mask permits no action.
        """
        if self._trunk:
            self._run_trunk(self._trunk, members, self.env_indices)
        is_valid = inference_kernels.sample_actions(
            self._mlp,
            members,
            self._mlp_inputs,
            self._inputs.masks,
            step,
            noise,
            dist_params,
            actions,
            env_actions,
            self._scratch,
        )
        if not is_valid:
            self._raise_inference_error(self.env_indices)

    def act_deterministic(
        self,
        members: np.ndarray,
        env_indices: np.ndarray,
        moments: np.ndarray,
        env_actions: np.ndarray,
    ) -> None:
        """Compute the mode of the action distribution for a subset of the envs.

        Args:
            members: The member that acts in each env, `[envs]`.
            env_indices: The envs to act in, in ascending order.
            moments: Accumulates the observations and their squares, `[envs, 2, stats_dim]`. An
                empty last axis turns that off.
            env_actions: Receives the actions scaled and clipped for the env,
                `[envs, action_size]`.

        Raises:
            DivergenceError: If an observation or the policy's output is not finite.
            EnvError: If an action mask permits no action.
        """
        if self._trunk:
            self._run_trunk(self._trunk, members, env_indices)
            if moments.shape[2]:
                self._accumulate_moments(env_indices, moments)
            # The kernel receives the trunk's outputs, whose moments are of no interest.
            moments = self.empty_moments
        is_valid = inference_kernels.select_deterministic_actions(
            self._mlp,
            members,
            self._mlp_inputs,
            self._inputs.masks,
            env_indices,
            moments,
            env_actions,
            self._scratch,
        )
        if not is_valid:
            self._raise_inference_error(env_indices)

    def _run_trunk(self, trunk: Trunk, members: np.ndarray, env_indices: np.ndarray) -> None:
        # Clipping or a ReLU in the trunk would hide a non-finite observation from the kernel.
        for observations in (self._inputs.features, self._inputs.pixels):
            if observations.size and observations.dtype != np.uint8:
                check_finite(observations, "an observation")
        trunk.forward(members, env_indices)

    def _accumulate_moments(self, env_indices: np.ndarray, moments: np.ndarray) -> None:
        layout = self._architecture.observation
        features = self._inputs.features[env_indices].astype(float)
        feature_moments = np.stack([features, features * features], axis=1)
        moments[env_indices, :, : layout.feature_dim] += feature_moments
        if layout.images:
            for env_index in env_indices:
                image_moments = compute_image_moments(layout, self._inputs.pixels[env_index])
                moments[env_index, :, layout.feature_dim :] += image_moments

    def _raise_inference_error(self, env_indices: np.ndarray) -> NoReturn:
        """Raise the error that explains why the kernel could not select an action."""
        validate_masks(self._architecture.action, self._inputs.masks[env_indices])
        raise_non_finite_action(self._inputs.features[env_indices])
