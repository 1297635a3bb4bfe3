"""Runs a user's `torch.nn.Module` as a pure function of flat weights and an observation."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybrid_search.envs.pytree import tree_map
from hybrid_search.errors import ConfigError
from hybrid_search.networks.batch_norm import track_running_statistics
from hybrid_search.networks.module_builder import compute_reference_output, rebuild_module
from hybrid_search.networks.module_inputs import ModuleInputAdapter
from hybrid_search.networks.module_spec import ModuleSpec

_REFERENCE_OUTPUT_TOLERANCE = 1e-2
"""The largest accepted change of the reference output, relative to its largest element."""


class FunctionalModule:
    """A user's module that takes its weights as an argument, so that autograd can reach them.

    Attributes:
        module: The underlying `torch.nn.Module`. Its own trainable weights are not used.
        adapter: Arranges the inputs of `module`.
    """

    def __init__(self, spec: ModuleSpec, device: torch.device | str = "cpu") -> None:
        """Rebuild the module.

        Args:
            spec: The module's specification.
            device: The device on which it runs.

        Raises:
            ConfigError: If the class has changed since `spec` was recorded.
        """
        module = rebuild_module(spec, spec.seed)
        self.adapter = ModuleInputAdapter(spec.observation_space, spec.input_format)
        expected_output = np.array(spec.reference_output)
        actual_output = np.array(compute_reference_output(module, self.adapter))
        if _has_output_changed(expected_output, actual_output):
            raise ConfigError(
                f"network.target={spec.target} has changed since it was trained: the same weights "
                "give different outputs. Revert that change."
            )
        self.module = module.to(device)
        self._spec = spec
        self._statistics_shapes = spec.statistics_shapes
        self._shapes = spec.param_shapes | self._statistics_shapes

    def split_params(self, params: Tensor) -> dict[str, Tensor]:
        """Return views of the flat `[spec.param_count]` `params`, by the names of the tensors."""
        shapes = self._shapes
        if not shapes:
            return {}
        chunks = params.split([math.prod(shape) for shape in shapes.values()])
        views = {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}
        for name in self._statistics_shapes:
            views[name] = views[name].detach()
        return views

    def forward(self, params: Tensor, features: Tensor, images: Sequence[Tensor]) -> Tensor:
        """Run the module for one member.

        Args:
            params: `[spec.param_count]` flat trainable weights and running statistics.
            features: `[batch, feature_dim]` normalized features.
            images: `[batch, height, width, channels]` for each normalized image.

        Returns:
            float32 `[batch, spec.output_size]`.
        """
        views = self.adapter.unflatten(features, images)
        # The module may modify its input in place, or require it to be contiguous.
        observation = tree_map(_clone_contiguous, views)
        weights = self.split_params(params)
        return torch.func.functional_call(self.module, weights, (observation,)).float()

    def update_batch_norm(self, params: Tensor, features: Tensor, images: Sequence[Tensor]) -> None:
        """Update the running statistics in `params`, in place, from one batch. See `forward`."""
        with torch.no_grad(), track_running_statistics(self.module, self._spec.batch_norm_sizes):
            self.forward(params, features, images)


class InferenceModule:
    """A user's module that encodes one observation at a time, on NumPy arrays.

    The module's weights and its input are views of preallocated NumPy buffers.
    """

    def __init__(self, spec: ModuleSpec) -> None:
        """Rebuild the module that `spec` describes. `from_spec` avoids doing so repeatedly."""
        functional_module = FunctionalModule(spec)
        self._params = np.zeros(spec.param_count, np.float32)
        module = functional_module.module
        for name, view in functional_module.split_params(torch.from_numpy(self._params)).items():
            is_weight = name in spec.param_shapes
            tensor = module.get_parameter(name) if is_weight else module.get_buffer(name)
            tensor.data = view
        self._module = module.requires_grad_(requires_grad=False)

        adapter = functional_module.adapter
        image_buffers = [adapter.create_image_buffer(image) for image in adapter.layout.images]
        feature_buffer = np.zeros((1, adapter.layout.feature_dim), np.float32)
        self._input_buffers = [*image_buffers, feature_buffer]
        self._observation = adapter.unflatten(
            torch.from_numpy(feature_buffer), [torch.from_numpy(buffer) for buffer in image_buffers]
        )

    @classmethod
    @functools.lru_cache(maxsize=4)
    def from_spec(cls, spec: ModuleSpec) -> Self:
        """Return this process's cached instance for `spec`, and create it if necessary."""
        return cls(spec)

    def forward(self, params: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Encode one observation.

        Args:
            params: One member's flat parameters, which start with the module's weights.
            inputs: Each normalized image as a flat channels-last array, and then the features.

        Returns:
            The `[spec.output_size]` output of the module.
        """
        self._params[:] = params[: len(self._params)]
        for buffer, values in zip(self._input_buffers, inputs, strict=True):
            buffer[:] = values.reshape(buffer.shape)
        # Copy the containers, because the module may remove keys from a dict that it receives.
        observation = tree_map(lambda tensor: tensor, self._observation)
        return self._module(observation).numpy()[0]


def _has_output_changed(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape:
        return True
    tolerance = _REFERENCE_OUTPUT_TOLERANCE * np.abs(expected).max()
    return bool(np.abs(actual - expected).max() > tolerance)


def _clone_contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
