"""Evaluates each member's critic on the observations that GAE needs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hybrid_search._kernels.constants import TERMINATED
from hybrid_search.learners.ppo.batch import group_by_member
from hybrid_search.learners.ppo.buffer import Transitions
from hybrid_search.networks.torch_network import (
    NetworkInput,
    TorchNetwork,
    get_layer_weights,
    normalize_images,
)
from hybrid_search.runtime.thread_pool import ThreadPool

type ValueKernel = Callable[[np.ndarray], np.ndarray]
"""Maps `[members, samples, feature_dim]` features to `[members, samples]` values."""

PIXELS_PER_CHUNK = 2**20
"""Images are converted to floats and evaluated in chunks of about this size, to bound memory."""


class CriticEvaluator:
    """Computes state values without gradients.

    Args:
        network: The network.
        parameters: The `[members, P]` tensor whose current values each call uses.
        thread_pool: Evaluates chunks of images in parallel.
        kernel: A compiled critic to use instead of torch, if there is one.
    """

    def __init__(
        self,
        network: TorchNetwork,
        parameters: Tensor,
        thread_pool: ThreadPool,
        kernel: ValueKernel | None,
    ) -> None:
        self._network = network
        self._weights = get_layer_weights(network.architecture, parameters)
        self._member_count = len(parameters)
        self._device = parameters.device
        self._thread_pool = thread_pool
        self._kernel = kernel

    def initialize_bias(self, transitions: Transitions, gamma: float) -> None:
        """Give each critic whose output layer is still zero the constant V with no mean TD error.

        That is V = mean(r) / (1 - γ c), where c is the fraction of steps that do not terminate.
        A critic that had to learn this constant would do so through the layers that it shares with
        the actor, which destroys their features. The advantages would also depend more on the
        time until truncation than on the action.

        Args:
            transitions: The transitions of all members, with rewards already normalized.
            gamma: The discount factor.
        """
        architecture = self._network.architecture
        if not architecture.fits_critic_bias:
            return
        output_layer = self._weights[architecture.layout.critic[-1]]
        for weight, bias, rewards, done_flags in zip(
            output_layer.weight,
            output_layer.bias,
            np.split(transitions.rewards, self._member_count),
            np.split(transitions.done_flags, self._member_count),
            strict=True,
        ):
            mean_discount = gamma * (done_flags != TERMINATED).mean()
            if mean_discount < 1 and not (weight.any() or bias.any()):
                bias.fill_(float(rewards.mean() / (1 - mean_discount)))

    def compute_values(
        self, transitions: Transitions, features: np.ndarray, scaling: np.ndarray
    ) -> np.ndarray:
        """Return the values of `transitions.inputs`, followed by those of its `final_inputs`.

        Every step's hidden state is stored, so the steps of a recurrent network are independent.

        Args:
            transitions: The source of the raw images and the hidden states.
            features: `[envs, horizon + 1 + truncations, feature_dim]` normalized features.
            scaling: `[2, stats_dim]`: the observations' mean and inverse standard deviation.

        Returns:
            `[envs, horizon + 1 + truncations]` float32 values.
        """
        env_count, step_count, feature_dim = features.shape
        if self._kernel is not None:
            values = self._kernel(features.reshape(self._member_count, -1, feature_dim))
            return values.reshape(env_count, step_count)

        inputs = transitions.inputs
        final_inputs = transitions.final_inputs
        hidden_state = np.concatenate([inputs.hidden_state, final_inputs.hidden_state], axis=1)
        if not self._network.architecture.observation.images:
            network_input = NetworkInput(
                self._to_tensor(features), (), self._to_tensor(hidden_state)
            )
            value_tensor = self._network.compute_values(self._weights, network_input)
            return value_tensor.cpu().numpy().reshape(env_count, step_count)

        # The two arrays of images are evaluated separately, since joining them would copy them.
        rollout_steps = slice(0, inputs.pixels.shape[1])
        final_steps = slice(inputs.pixels.shape[1], None)
        value_parts = [
            self._compute_image_values(features[:, steps], pixels, hidden_state[:, steps], scaling)
            for pixels, steps in [
                (inputs.pixels, rollout_steps),
                (final_inputs.pixels, final_steps),
            ]
            if pixels.size
        ]
        return np.hstack(value_parts)

    def _compute_image_values(
        self,
        features: np.ndarray,
        pixels: np.ndarray,
        hidden_state: np.ndarray,
        scaling: np.ndarray,
    ) -> np.ndarray:
        """Return the `[envs, time]` values of `[envs, time, ...]` inputs, chunk by chunk."""
        architecture = self._network.architecture
        layout = architecture.observation
        scaling_tensor = torch.from_numpy(scaling).to(self._device)

        def evaluate_chunk(features: Tensor, pixels: Tensor, hidden_state: Tensor) -> Tensor:
            images = normalize_images(layout, pixels, scaling_tensor)
            network_input = NetworkInput(features, images, hidden_state)
            return self._network.compute_values(self._weights, network_input)

        chunk_size = math.ceil(PIXELS_PER_CHUNK / (self._member_count * layout.pixel_count))
        # A user's module is not thread-safe.
        map_chunks = map if architecture.module else self._thread_pool.map
        value_chunks = map_chunks(
            evaluate_chunk,
            self._to_tensor(features).split(chunk_size, 1),
            self._to_tensor(pixels).split(chunk_size, 1),
            self._to_tensor(hidden_state).split(chunk_size, 1),
        )
        return torch.cat(list(value_chunks), 1).cpu().numpy().reshape(len(pixels), -1)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return group_by_member(array, self._member_count, self._device)
