"""CPU inference of the layers before the actor's MLP: encoders or a user's module, and the GRU."""

import numpy as np

from hybrid_search._kernels.encoder import gru_step, run_encoder
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.networks.kernel_params import create_encoder_tables
from hybrid_search.rollouts.normalization import normalize_features
from hybrid_search.rollouts.policy_params import PolicyParams

_GRU_GATE_COUNT = 3


class Trunk:
    """Maps the rows of an input buffer to the inputs of the actor's MLP.

    Attributes:
        outputs: The results, `[envs, width]`. With a GRU, this is `inputs.hidden_state`.
    """

    def __init__(self, policy: PolicyParams, inputs: PolicyInput) -> None:
        """Allocate the buffers for running `policy` on `inputs`."""
        self._policy = policy
        self._inputs = inputs
        architecture = policy.architecture
        layout = architecture.layout
        env_count = len(inputs.features)

        self._normalized_images = [
            np.zeros((env_count, np.prod(image.height_width_channels)), np.float32)
            for image in architecture.observation.images
        ]
        self._row_stats_indices = [
            image.get_row_stats_indices() for image in architecture.observation.images
        ]
        self._normalized_features = np.zeros_like(inputs.features)
        # The order of the encoders, and of a user module's inputs. Features come last.
        self._normalized_inputs = [*self._normalized_images, self._normalized_features]

        self._encoder_tables = create_encoder_tables(architecture)
        convolution_sizes = [
            convolution.output_size
            for encoder in layout.encoders
            for convolution in encoder.convolutions
        ]
        self._encoder_scratch = np.zeros((2, max(convolution_sizes, default=0)), np.float32)
        next_layers = layout.gru or layout.actor
        self._embeddings = np.zeros((env_count, next_layers[0].input_size), np.float32)

        self._gru_offsets = np.array([layer.offset for layer in layout.gru], np.int64)
        gate_width = _GRU_GATE_COUNT * architecture.gru_hidden_size
        self._gru_scratch = np.zeros((2, gate_width), np.float32)
        self.outputs = inputs.hidden_state if layout.gru else self._embeddings

        self._user_module = None
        if architecture.module:
            from hybrid_search.networks.user_module import InferenceModule  # It imports torch.

            self._user_module = InferenceModule.from_spec(architecture.module)

    def forward(self, members: np.ndarray, env_indices: np.ndarray) -> None:
        """Compute the rows `env_indices` of `outputs`.

        Args:
            members: The member that acts in each env, `[envs]`.
            env_indices: The rows to compute, in ascending order.
        """
        self._normalize_inputs(env_indices)
        params = self._policy.params
        encoder_dim = self._policy.architecture.encoder_dim
        for encoder_index, tables in enumerate(self._encoder_tables):
            run_encoder(
                params,
                members,
                env_indices,
                tables.convolutions,
                tables.dense,
                self._normalized_inputs[encoder_index],
                encoder_index * encoder_dim,
                self._embeddings,
                self._encoder_scratch,
            )
        if self._user_module:
            for env_index in env_indices.tolist():
                module_inputs = [array[env_index] for array in self._normalized_inputs]
                self._embeddings[env_index] = self._user_module.forward(
                    params[members[env_index]], module_inputs
                )
        if len(self._gru_offsets):
            gru_step(
                params,
                members,
                env_indices,
                self._gru_offsets,
                self._embeddings,
                self.outputs,
                self._gru_scratch,
            )

    def _normalize_inputs(self, env_indices: np.ndarray) -> None:
        """Normalize all features, and the images up to the last of `env_indices`, in place."""
        layout = self._policy.architecture.observation
        scaling = self._policy.observation_scaling
        if layout.feature_dim:
            self._normalized_features[:] = normalize_features(self._inputs.features, self._policy)
        env_count = env_indices[-1] + 1 if len(env_indices) else 0
        for image, stats_indices, normalized in zip(
            layout.images, self._row_stats_indices, self._normalized_images, strict=True
        ):
            row_mean, row_inv_std = scaling.take(stats_indices, axis=1)
            shape = (env_count, image.stored_shape[0], len(stats_indices))
            raw_rows = self._inputs.pixels[:env_count, image.columns].reshape(shape)
            rows = normalized[:env_count].reshape(shape)
            np.subtract(raw_rows, row_mean, out=rows)
            rows *= row_inv_std
