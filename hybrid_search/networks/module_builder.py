"""Constructs a user's `torch.nn.Module` deterministically, and rebuilds it from a `ModuleSpec`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hybrid_search._utils.call_arguments import convert_kwargs
from hybrid_search.envs.factory import validate_call_signature
from hybrid_search.errors import ConfigError
from hybrid_search.networks.module_inputs import ModuleInputAdapter
from hybrid_search.networks.module_spec import ModuleSpec

_REFERENCE_OUTPUT_SIZE = 16


@contextmanager
def fork_torch_rng(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator within the block, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def construct_module(
    module_class: type,
    target: str,
    kwargs: dict[str, Any],
    adapter: ModuleInputAdapter,
    seed: int,
    *,
    has_typed_kwargs: bool = True,
) -> nn.Module:
    """Construct a user's module in float32 and in evaluation mode.

    Args:
        module_class: The class that `target` names.
        target: The value of `network.target`, for error messages.
        kwargs: The value of `network.kwargs`.
        adapter: Provides the observation space that the constructor receives.
        seed: The torch seed under which the constructor runs.
        has_typed_kwargs: Whether a list in `kwargs` is converted to the type of its parameter.

    Returns:
        The module, with any lazy layers initialized.

    Raises:
        ConfigError: If `module_class` is not a module class, or does not accept `kwargs`.
    """
    setting = f"network.target={target}"
    # A policy file names the class, and must not be able to call any other object.
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise ConfigError(f"{setting} is not a subclass of torch.nn.Module.")
    input_space = adapter.create_space()
    validate_call_signature(
        module_class, (input_space,), kwargs, f"{setting}(observation_space, **network.kwargs)"
    )
    arguments = convert_kwargs(module_class if has_typed_kwargs else None, kwargs, "network.kwargs")
    with fork_torch_rng(seed), torch.no_grad():
        module = module_class(input_space, **arguments).float()
        module.eval()
        if adapter.layout.is_raw:
            _disable_nested_tensors(module)
        module(adapter.create_probe())  # This initializes lazy layers.
    return module


def _disable_nested_tensors(module: nn.Module) -> None:
    """Make a transformer's padded positions independent of whether gradients are computed."""
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False


def rebuild_module(spec: ModuleSpec, seed: int) -> nn.Module:
    """Construct the module that a spec describes, and load the spec's constants into it.

    Args:
        spec: The module's specification.
        seed: The torch seed under which the constructor runs.

    Returns:
        The module, with the trainable weights that its constructor drew.

    Raises:
        ConfigError: If the class's weights or buffers differ from those that the spec lists.
    """
    adapter = ModuleInputAdapter(spec.observation_space, spec.input_format)
    module = construct_module(
        spec.module_class,
        spec.target,
        spec.kwargs,
        adapter,
        seed,
        has_typed_kwargs=spec.has_typed_kwargs,
    )
    constants = get_constants(module)
    tensors = get_trainable_params(module) | constants
    actual_shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    constant_shapes = {name: list(array.shape) for name, array in spec.constants.items()}
    expected_shapes = spec.param_shapes | constant_shapes
    for name in expected_shapes | actual_shapes:
        has_same_shape = expected_shapes.get(name) == actual_shapes.get(name)
        has_same_trainability = (name in constants) == (name in spec.constants)
        if not (has_same_shape and has_same_trainability):
            raise ConfigError(
                f"network.target={spec.target} has changed since it was trained: its {name} has a "
                "different shape, or was added, removed, frozen or unfrozen. Revert that change."
            )
    for name, tensor in constants.items():
        tensor.data = torch.from_numpy(spec.constants[name].copy())
    return module


def sample_module_params(spec: ModuleSpec, seed: int) -> Tensor:
    """Return the `[spec.param_count]` parameters that the constructor draws under `seed`."""
    module = rebuild_module(spec, seed)
    statistics = map(module.get_buffer, spec.statistics_shapes)
    tensors = [*get_trainable_params(module).values(), *statistics]
    flat_tensors = [tensor.detach().flatten().float() for tensor in tensors]
    # The empty tensor allows for a module that has no trainable weights.
    return torch.cat([torch.zeros(0), *flat_tensors]).float()


def get_trainable_params(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of `module` that require a gradient, by name."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def get_constants(module: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters and the buffers of `module`, by name."""
    frozen_params = {
        name: weight for name, weight in module.named_parameters() if not weight.requires_grad
    }
    return frozen_params | dict(module.named_buffers())


def compute_reference_output(module: nn.Module, adapter: ModuleInputAdapter) -> list[float]:
    """Return the leading outputs of `module` for fixed random weights and a fixed observation."""
    rng = np.random.RandomState(0)
    weights = {}
    for name, weight in get_trainable_params(module).items():
        # 1 / √fan_in keeps the activations of a deep module at a size of about 1.
        std = (len(weight) / weight.numel()) ** 0.5 if weight.ndim > 1 else 1
        weights[name] = torch.tensor(rng.normal(0, std, weight.shape), dtype=weight.dtype)
    observation = adapter.create_probe()
    with torch.no_grad():
        output = torch.func.functional_call(module, weights, (observation,))
    return output[0, :_REFERENCE_OUTPUT_SIZE].nan_to_num(nan=0, posinf=0, neginf=0).tolist()
