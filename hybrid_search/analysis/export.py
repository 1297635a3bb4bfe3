"""Exports a policy as a self-contained ONNX model, and verifies it against the policy."""

import copy
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from hybrid_search._utils.imports import import_extra
from hybrid_search.envs.actions import ActionLayout, ActionLeaf, ActionTransform, iter_action_leaves
from hybrid_search.envs.images import ImageSpec
from hybrid_search.envs.observation_masks import MASK_KEY
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.envs.pytree import format_path, iter_leaves
from hybrid_search.errors import ConfigError, HybridSearchError, format_error
from hybrid_search.networks.distributions import apply_action_masks, compute_mode
from hybrid_search.networks.torch_network import (
    NetworkInput,
    TorchNetwork,
    group_by_layer,
    normalize_features,
    normalize_images,
    split_params,
)
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.storage.files import write_atomically
from hybrid_search.storage.policy import Policy

# The documented names of the model's inputs and outputs.
_OBSERVATION_INPUT = "observation"
_HIDDEN_STATE_INPUT = "memory"
_ACTION_OUTPUT = "action"
_HIDDEN_STATE_OUTPUT = "next_memory"

_EXAMPLE_COUNT = 256
_MAX_RAW_EXAMPLE = 1e4
"""Many spaces declare the largest float32 as a bound, which would overflow in the network."""
_MAX_FLOAT32_ERROR = 1e-3
"""In standard deviations of a feature. If float32 would lose more, the model takes float64."""
_ACTION_RTOL = 1e-3
_ACTION_ATOL_PER_SCALE = 1e-4
_HIDDEN_STATE_ATOL = 1e-3
_MIN_DISCRETE_AGREEMENT = 0.99
"""Below 1, because a discrete action can flip where two logits are equal up to rounding."""


def _to_torch_dtype(dtype: np.dtype | None) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _get_feature_offset(policy: Policy) -> np.ndarray | None:
    """Return the policy's observation offset for the features that are not pixels."""
    if policy.observation_offset is None:
        return None
    feature_mask = policy.architecture.observation.get_feature_mask(policy.observation_space)
    return policy.observation_offset[feature_mask]


def _get_batched_axes(image: ImageSpec) -> tuple[int, ...]:
    """Return the permutation from the env's axis order to the network's, for a batch of images."""
    return (0, *(axis + 1 for axis in image.axes))


class _ExportedPolicy(torch.nn.Module):
    """The deterministic policy as one module, including normalization and action scaling.

    Args:
        policy: The policy to export.
        input_names: The names of the positional arguments of `forward`.
    """

    def __init__(self, policy: Policy, input_names: Sequence[str]) -> None:
        super().__init__()
        self._policy = policy
        self._input_names = input_names
        self._feature_offset = _get_feature_offset(policy)
        self._network = TorchNetwork(policy.architecture)
        # The exporter requires the user's module to be registered as a submodule.
        self.user_module = self._network.module.module if self._network.module else None
        tensors = split_params(policy.architecture, torch.from_numpy(policy.parameters))
        self._weights = group_by_layer(policy.architecture, [tensor.clone() for tensor in tensors])
        self._scaling = torch.from_numpy(policy.policy_params.observation_scaling)
        self._action_map = torch.from_numpy(policy.policy_params.mlp.action_map)

    def _preprocess_features(self, features: Tensor) -> Tensor:
        if self._feature_offset is not None:
            features = (features - torch.from_numpy(self._feature_offset).to(features)).float()
        layout = self._policy.architecture.observation
        if self._policy.scaling is None or layout.is_raw:
            return features
        clip = self._policy.policy_params.observation_clip
        return normalize_features(layout, features, self._scaling, clip)

    def _preprocess_images(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        layout = self._policy.architecture.observation
        if not layout.images:
            return []
        flat_images = []
        for image in layout.images:
            batch = inputs[format_path(_OBSERVATION_INPUT, image.path)]
            flat_images.append(batch.permute(*_get_batched_axes(image)).flatten(1).float())
        return normalize_images(layout, torch.cat(flat_images, 1)[None], self._scaling)

    def _create_network_input(self, inputs: Mapping[str, Tensor]) -> NetworkInput:
        """Preprocess the model's inputs, and prepend a population axis of size 1."""
        batch_size = inputs[self._input_names[0]].shape[0]
        empty = torch.zeros((batch_size, 0), dtype=torch.float32)
        features = empty
        if self._policy.architecture.observation.feature_dim:
            features = self._preprocess_features(inputs[_OBSERVATION_INPUT])
        return NetworkInput(
            features=features[None],
            images=self._preprocess_images(inputs),
            hidden_state=inputs.get(_HIDDEN_STATE_INPUT, empty)[None],
        )

    def _to_env_actions(self, actions: Tensor, leaf: ActionLeaf) -> Tensor:
        """Scale and clip the columns of one leaf of the action space, and cast to its dtype."""
        dtype = _to_torch_dtype(leaf.space.dtype)
        # Computing in the space's own precision makes clipped actions equal its bounds exactly.
        compute_dtype = torch.float64 if dtype == torch.float64 else torch.float32
        offset, scale, low, high = self._action_map[:, leaf.columns].to(compute_dtype)
        env_actions = offset + scale * actions[:, leaf.columns].to(compute_dtype)
        env_actions = torch.minimum(torch.maximum(env_actions, low), high)
        if not dtype.is_floating_point:
            env_actions = env_actions.round()
        return env_actions.to(dtype).reshape(-1, *(leaf.space.shape or ()))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return a batch of actions for each action leaf, then any next hidden state."""
        inputs = dict(zip(self._input_names, tensors, strict=True))
        layout = self._policy.architecture.action
        trunk_output = self._network.compute_trunk(
            self._weights, self._create_network_input(inputs)
        )
        dist_params = self._network.compute_dist_params(self._weights, trunk_output)[0]
        if layout.is_masked:
            dist_params = apply_action_masks(layout, dist_params, inputs[MASK_KEY])
        actions = compute_mode(layout, dist_params)
        action_leaves = iter_action_leaves(self._policy.action_space)
        outputs = [self._to_env_actions(actions, leaf) for leaf in action_leaves]
        if _HIDDEN_STATE_INPUT in inputs:
            outputs.append(trunk_output[0])
        return tuple(outputs)


class _Examples(NamedTuple):
    """One batch of random inputs, in the ONNX model's format and in `CpuPolicy`'s."""

    onnx_inputs: dict[str, np.ndarray]
    policy_input: PolicyInput


def _sample_valid_features(policy: Policy, rng: np.random.Generator) -> np.ndarray:
    """Sample features within the observation space, since a module may use them as indices."""
    space = copy.deepcopy(policy.observation_space)
    layout = policy.architecture.observation
    image_paths = {image.path for image in layout.images}
    columns = []
    for path, leaf_space in iter_leaves(space):
        if path in image_paths:
            continue
        leaf_space.seed(int(rng.integers(2**32)))
        samples = [spaces.flatten(leaf_space, leaf_space.sample()) for _ in range(_EXAMPLE_COUNT)]
        columns.append(np.array(samples, float).clip(-_MAX_RAW_EXAMPLE, _MAX_RAW_EXAMPLE))
    return np.hstack(columns)


def _add_example_features(policy: Policy, examples: _Examples, rng: np.random.Generator) -> None:
    """Sample features from a normal distribution with the policy's observation statistics."""
    feature_dim = policy.architecture.observation.feature_dim
    mean, inv_std = policy.policy_params.observation_scaling[:, :feature_dim]
    offset = _get_feature_offset(policy)
    if offset is None:
        offset = np.zeros_like(mean)
    float32_error = np.abs(offset) * inv_std * np.finfo(np.float32).eps
    dtype = np.float64 if (float32_error > _MAX_FLOAT32_ERROR).any() else np.float32
    noise = rng.standard_normal((_EXAMPLE_COUNT, feature_dim))
    features = (offset + mean + noise / inv_std).astype(dtype)
    if policy.architecture.observation.is_raw:
        features[:] = _sample_valid_features(policy, rng)
    examples.onnx_inputs[_OBSERVATION_INPUT] = features
    examples.policy_input.features[:] = features - offset.astype(dtype)


def _add_example_images(policy: Policy, examples: _Examples, rng: np.random.Generator) -> None:
    """Sample each image with the policy's pixel statistics, within the bounds of its space."""
    layout = policy.architecture.observation
    scaling = policy.policy_params.observation_scaling if policy.scaling is None else policy.scaling
    leaf_spaces = dict(iter_leaves(policy.observation_space))
    for image in layout.images:
        space = leaf_spaces[image.path]
        row_mean, row_inv_std = scaling[:, image.get_row_stats_indices()]
        noise = rng.standard_normal((_EXAMPLE_COUNT, image.stored_shape[0], len(row_mean)))
        stored_pixels = (row_mean + noise / row_inv_std).reshape(-1, *image.stored_shape)
        pixels = stored_pixels.transpose(np.argsort(_get_batched_axes(image)))
        pixels = pixels.clip(getattr(space, "low", 0), getattr(space, "high", 1))
        if not np.issubdtype(space.dtype, np.floating):
            pixels = pixels.round()
        pixels = pixels.astype(space.dtype, order="C")
        examples.onnx_inputs[format_path(_OBSERVATION_INPUT, image.path)] = pixels
        flat_pixels = pixels.transpose(_get_batched_axes(image)).reshape(_EXAMPLE_COUNT, -1)
        examples.policy_input.pixels[:, image.columns] = flat_pixels


def _sample_action_masks(layout: ActionLayout, rng: np.random.Generator) -> np.ndarray:
    """Allow each action with probability 0.5, and at least one in each categorical."""
    uniforms = rng.random((_EXAMPLE_COUNT, layout.mask_size))
    blocks = np.split(uniforms, np.cumsum(layout.category_sizes)[:-1], axis=1)
    return np.hstack([block >= np.minimum(block.max(1, keepdims=True), 0.5) for block in blocks])


def _create_examples(policy: Policy) -> _Examples:
    """Sample plausible inputs, with which the model is traced and then verified."""
    architecture = policy.architecture
    rng = np.random.default_rng(0)
    policy_input = PolicyInput.create_empty(
        _EXAMPLE_COUNT,
        architecture.observation,
        architecture.action.mask_size,
        architecture.gru_hidden_size,
    )
    examples = _Examples({}, policy_input)
    if architecture.observation.feature_dim:
        _add_example_features(policy, examples, rng)
    _add_example_images(policy, examples, rng)
    if architecture.action.is_masked:
        masks = _sample_action_masks(architecture.action, rng)
        examples.onnx_inputs[MASK_KEY] = masks
        policy_input.masks[:] = masks
    if architecture.gru_hidden_size:
        policy_input.hidden_state[:] = rng.uniform(-1, 1, policy_input.hidden_state.shape)
        examples.onnx_inputs[_HIDDEN_STATE_INPUT] = policy_input.hidden_state.copy()
    return examples


def _serialize_model(policy: Policy, onnx_inputs: Mapping[str, np.ndarray]) -> bytes:
    """Trace the policy with a dynamic batch size, and return the ONNX protobuf."""
    input_names = list(onnx_inputs)
    output_names = [
        format_path(_ACTION_OUTPUT, leaf.path) for leaf in iter_action_leaves(policy.action_space)
    ]
    if _HIDDEN_STATE_INPUT in onnx_inputs:
        output_names.append(_HIDDEN_STATE_OUTPUT)
    dynamic_axes = tuple({0: "batch"} for _ in input_names)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                _ExportedPolicy(policy, input_names).eval(),
                tuple(map(torch.from_numpy, onnx_inputs.values())),
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=(dynamic_axes,),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = format_error(error.__cause__ or error).splitlines()[0]
            raise ConfigError(f"torch cannot export this network to ONNX: {cause}") from None
    assert program is not None
    if policy.env:
        program.model.metadata_props.update(policy.env.to_onnx_metadata())
        program.model.doc_string = policy.env.format_wrapper_notice()
    for node in program.model.graph:
        node.metadata_props.clear()  # They contain stack traces with local file paths.
    return program.model_proto.SerializeToString()


def _are_outputs_close(
    policy: Policy, policy_input: PolicyInput, onnx_outputs: Sequence[np.ndarray]
) -> bool:
    """Return whether the ONNX outputs match the actions and next hidden state of `CpuPolicy`."""
    cpu_policy = CpuPolicy(policy.policy_params, policy_input)
    member_indices = np.zeros(_EXAMPLE_COUNT, np.int64)
    expected_actions = np.zeros((_EXAMPLE_COUNT, policy.architecture.action.size))
    # This also advances `policy_input.hidden_state` in place.
    cpu_policy.act_deterministic(
        member_indices, cpu_policy.env_indices, cpu_policy.empty_moments, expected_actions
    )
    action_scale = ActionTransform.from_space(policy.action_space).scale
    action_leaves = iter_action_leaves(policy.action_space)
    for leaf, actions in zip(action_leaves, onnx_outputs, strict=False):
        is_continuous = isinstance(leaf.space, spaces.Box) and np.issubdtype(
            leaf.space.dtype, np.floating
        )
        expected = expected_actions[:, leaf.columns]
        is_close = np.isclose(
            actions.reshape(_EXAMPLE_COUNT, -1),
            expected if is_continuous else np.rint(expected),
            rtol=_ACTION_RTOL,
            atol=_ACTION_ATOL_PER_SCALE * action_scale[leaf.columns],
        )
        min_agreement = 1 if is_continuous else _MIN_DISCRETE_AGREEMENT
        if is_close.mean() < min_agreement:
            return False
    if not policy.architecture.gru_hidden_size:
        return True
    return np.allclose(onnx_outputs[-1], policy_input.hidden_state, atol=_HIDDEN_STATE_ATOL)


def export_onnx(policy: Policy, path: Path) -> None:
    """Write the deterministic policy as an ONNX model, after verifying it in onnxruntime.

    Args:
        policy: The policy to export.
        path: The file to write.

    Raises:
        ConfigError: If the `onnx` extra is missing, or torch cannot export the network.
        HybridSearchError: If the model's outputs differ from the policy's.
    """
    onnxruntime = import_extra("onnxruntime", "onnx", "Exporting to ONNX")
    import_extra("onnxscript", "onnx", "Exporting to ONNX")
    onnxruntime.disable_telemetry_events()
    examples = _create_examples(policy)
    model = _serialize_model(policy, examples.onnx_inputs)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    onnx_outputs = session.run(None, examples.onnx_inputs)
    if not _are_outputs_close(policy, examples.policy_input, onnx_outputs):
        raise HybridSearchError(
            f"onnxruntime's actions differ from the policy's, so {path} was not written."
        )
    write_atomically(path, model)
