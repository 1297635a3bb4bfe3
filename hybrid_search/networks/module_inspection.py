"""Checks that a user's module is a pure function of its weights and one observation."""

from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from hybrid_search.errors import ConfigError
from hybrid_search.networks.batch_norm import find_adaptive_layers
from hybrid_search.networks.module_builder import (
    compute_reference_output,
    construct_module,
    fork_torch_rng,
    get_constants,
    get_trainable_params,
)
from hybrid_search.networks.module_inputs import PROBE_BATCH_SIZE, ModuleInputAdapter
from hybrid_search.networks.module_spec import ModuleInputFormat, ModuleSpec, resolve_module_class

_BATCH_SIZE_TOLERANCE = 1e-3
"""The relative difference that rounding may cause between one row's outputs in two batches."""


def inspect_module(
    target: str,
    kwargs: dict[str, Any],
    observation_space: gym.Space,
    seed: int,
    input_format: ModuleInputFormat = ModuleInputFormat(),  # noqa: B008
) -> ModuleSpec:
    """Construct a user's module once, validate it, and record how to rebuild it.

    Args:
        target: The value of `network.target`.
        kwargs: The value of `network.kwargs`.
        observation_space: The env's observation space.
        seed: The torch seed under which the module is constructed.
        input_format: The form of the module's inputs. If they are raw, the order of an image's
            axes is the first of `_list_input_formats` that the module accepts.

    Returns:
        The module's specification.

    Raises:
        ConfigError: If the module cannot be constructed, does not return `[batch, features]`, or
            its output depends on anything but its weights and the observation.
    """
    preferred_format, *fallback_formats = _list_input_formats(observation_space, input_format)
    try:
        return _create_spec(target, kwargs, observation_space, seed, preferred_format)
    except Exception as error:
        for fallback_format in fallback_formats:
            with suppress(Exception):
                return _create_spec(target, kwargs, observation_space, seed, fallback_format)
        adapter = ModuleInputAdapter(observation_space, preferred_format)
        if adapter.layout.images and not isinstance(error, ConfigError):
            error.add_note(
                f"network.target={target} receives {adapter.create_space()}. If an image has the "
                "wrong axis first, set network.channel_axis=first or network.channel_axis=last."
            )
        raise


def _list_input_formats(
    observation_space: gym.Space, input_format: ModuleInputFormat
) -> list[ModuleInputFormat]:
    """Return the formats in which to try a module, in the order of preference.

    Stable-Baselines3 makes only byte images channels-first, so a module may expect any other image
    in either form. For two-axis grids, which often hold token ids, the env's shape is preferred.
    """
    if not input_format.is_raw:
        return [input_format]
    sb3_format = input_format._replace(has_sb3_axes=True)
    adapter = ModuleInputAdapter(observation_space, sb3_format)
    ambiguous_images = list(filter(adapter.keeps_env_axes, adapter.layout.images))
    if not ambiguous_images:
        return [input_format]
    if all(len(image.shape) == 2 for image in ambiguous_images):
        return [sb3_format, input_format]
    return [input_format, sb3_format]


def _create_spec(
    target: str,
    kwargs: dict[str, Any],
    observation_space: gym.Space,
    seed: int,
    input_format: ModuleInputFormat,
) -> ModuleSpec:
    setting = f"network.target={target}"
    module_class = resolve_module_class(target)
    adapter = ModuleInputAdapter(observation_space, input_format)
    module = construct_module(module_class, target, kwargs, adapter, seed)
    _check_no_batch_statistics(module, setting)

    constants = {
        name: tensor.detach().numpy().copy() for name, tensor in get_constants(module).items()
    }
    with fork_torch_rng(seed), torch.no_grad():
        output = module(adapter.create_probe())
        repeated_output = module(adapter.create_probe())
        single_row_output = module(adapter.create_probe(row_count=1))
    _check_output_shape(output, PROBE_BATCH_SIZE, setting)
    _check_output_shape(single_row_output, 1, setting)

    for name, tensor in get_constants(module).items():
        if not np.array_equal(tensor, constants[name]):
            raise _create_impurity_error(setting, f"changes its {name}")
    if not torch.equal(output, repeated_output):
        raise _create_impurity_error(setting, "is random in evaluation mode, or keeps state")

    absolute_tolerance = _BATCH_SIZE_TOLERANCE * float(output.abs().max())
    if not torch.allclose(
        output[:1], single_row_output, rtol=_BATCH_SIZE_TOLERANCE, atol=absolute_tolerance
    ):
        raise ConfigError(
            f"{setting}: `forward` mixes the rows of a batch, which belong to different envs. "
            "Compute each row independently."
        )

    trainable_params = get_trainable_params(module)
    return ModuleSpec(
        module_class=module_class,
        observation_space=observation_space,
        input_format=input_format,
        target=target,
        kwargs=kwargs,
        seed=seed,
        param_shapes={name: list(weight.shape) for name, weight in trainable_params.items()},
        batch_norm_sizes=find_adaptive_layers(module, adapter.create_probe()),
        output_size=output.shape[1],
        reference_output=compute_reference_output(module, adapter),
        constants=constants,
    )


def _check_no_batch_statistics(module: nn.Module, setting: str) -> None:
    """Reject batch norm that uses the statistics of the batch even in evaluation mode."""
    for name, layer in module.named_modules():
        is_batch_norm = isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
        if is_batch_norm and not layer.track_running_stats:
            raise ConfigError(
                f"{setting}: its {name} ({type(layer).__name__}) has track_running_stats=False, "
                "which would make an action depend on other envs. Remove that argument."
            )


def _check_output_shape(output: Any, batch_size: int, setting: str) -> None:
    if isinstance(output, Tensor) and output.ndim == 2 and len(output) == batch_size:
        return
    description = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    raise ConfigError(
        f"{setting}: for a batch of {batch_size}, `forward` returns {description}. It must return "
        "one [batch, features] tensor, from which the action and the value are computed."
    )


def _create_impurity_error(setting: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{setting}: `forward` {cause}. It must be a function of its weights and the observation. "
        "For a recurrent policy, set network.gru_hidden_size."
    )
