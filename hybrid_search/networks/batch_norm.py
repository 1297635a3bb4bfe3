"""The running statistics of the batch norm layers in a user's module.

A module always runs in evaluation mode, so an action depends on one observation alone, and PPO
differentiates the same function that acted. The running statistics follow the module's weights in
the parameter vector, and so are copied, sent and stored with them. They receive no gradient and no
ES noise. PPO updates them once after each update of the weights.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from hybrid_search.networks.layout import Architecture

_CHANNEL_AXIS = 1


def find_adaptive_layers(module: nn.Module, probe: Any) -> dict[str, int]:
    """Find the batch norm layers whose running statistics are meant to follow the data.

    A layer keeps its statistics if it is frozen or part of a frozen submodule, if the module's
    `train` method leaves it in evaluation mode, or if it runs under `torch.no_grad`.

    Args:
        module: The user's module, in evaluation mode.
        probe: An argument for `forward`.

    Returns:
        The number of channels of each layer, by the layer's name.
    """
    module.train()
    layers = [layer for layer in _iter_unfrozen_modules(module) if _has_running_statistics(layer)]
    layers = [layer for layer in layers if layer.training]
    module.eval()
    if not layers:
        return {}
    channel_counts = {}

    def record_channel_count(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            channel_counts[layer] = arguments[0].shape[_CHANNEL_AXIS]

    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_channel_count))
        module(probe)
    return {
        name: channel_counts[layer]
        for name, layer in module.named_modules()
        if layer in channel_counts
    }


def _iter_unfrozen_modules(module: nn.Module) -> Iterator[nn.Module]:
    weights = list(module.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        return
    yield module
    for child in module.children():
        yield from _iter_unfrozen_modules(child)


def _has_running_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "track_running_stats", False)


@contextmanager
def track_running_statistics(module: nn.Module, layers: Mapping[str, int]) -> Iterator[None]:
    """Within the block, each of `layers` updates its statistics from its input before it runs.

    A later layer therefore sees the outputs of the updated earlier layers.
    """
    with ExitStack() as hooks:
        for name in layers:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(_update_running_statistics))
        yield


def _update_running_statistics(layer: Any, arguments: tuple[Tensor, ...]) -> None:
    """Average the first batches equally, and the later ones with the layer's momentum."""
    samples = arguments[0].movedim(_CHANNEL_AXIS, 0).flatten(1)
    if samples.shape[1] < 2:
        return
    variance, mean = torch.var_mean(samples, dim=1)
    layer.num_batches_tracked.add_(1)
    weight = max(layer.momentum or 0, 1 / layer.num_batches_tracked.item())
    layer.running_mean.lerp_(mean, weight)
    layer.running_var.lerp_(variance, weight)


def create_weight_mask(architecture: Architecture, device: torch.device) -> Tensor:
    """Return a `[1, P]` tensor that is 0 for running statistics, and 1 for all other parameters."""
    mask = torch.ones((1, architecture.param_count), dtype=torch.float32, device=device)
    for columns in architecture.batch_norm_slices:
        mask[:, columns] = 0
    return mask


def replace_running_statistics(
    architecture: Architecture, params: Tensor, source: Tensor
) -> Tensor:
    """Return `[members, P]` `params` with the mean running statistics of the rows of `source`.

    Neither argument is modified. If the network has no such statistics, the result is `params`.
    """
    if not architecture.batch_norm_slices:
        return params
    result = params.clone()
    for columns in architecture.batch_norm_slices:
        # In float64, the mean of equal rows equals each of them.
        result[:, columns] = source[:, columns].double().mean(0)
    return result
