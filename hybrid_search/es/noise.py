"""Gaussian parameter noise, from which an ES population is sampled."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from hybrid_search.networks.batch_norm import create_weight_mask
from hybrid_search.networks.layout import Architecture, ParameterLayout
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.rollouts import noise_seeds
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import PerturbSettings

_REFERENCE_PARAM_COUNT = 250
_MIN_NOISE_SCALE = 0.15
_BIAS_NOISE_SCALE = 0.25


@lru_cache(maxsize=1)  # Both `ask` and `tell` need the scales in every generation.
def compute_noise_scales(layout: ParameterLayout, device: torch.device) -> Tensor:
    """Return the `[1, P]` factors that `algo.scale_noise` applies to ES's noise and updates.

    They let one σ serve actors of many sizes: the more parameters an actor has, the noisier is the
    gradient estimate, and the smaller is the factor. Biases get a smaller factor still, because
    they favour constant actions, which raise the return early and are often a local optimum.
    """
    actor_param_count = layout.actor[-1].end
    weight_scale = min(max(_REFERENCE_PARAM_COUNT / actor_param_count, _MIN_NOISE_SCALE), 1)
    scales = create_zeros(1, layout.layers[-1].end, device=device) + weight_scale
    for layer in layout.layers:
        if layer.input_size:
            bias_start = layer.end - layer.output_size
            scales[:, bias_start : layer.end] *= _BIAS_NOISE_SCALE
    return scales


def compute_layer_scales(architecture: Architecture, params: Tensor) -> Tensor:
    """Return noise factors in proportion to the magnitude of each actor layer's parameters.

    After PPO, the output layer has the smallest weights and the actions are most sensitive to them.

    Args:
        architecture: The network's architecture.
        params: The parameters, of shape `[1, P]`.

    Returns:
        For each actor parameter, its layer's root mean square divided by that of the whole actor,
        and 0 for every other parameter. The shape is `[1, P]`.
    """
    if architecture.batch_norm_slices:
        params = params * create_weight_mask(architecture, params.device)
    actor_squares = params[:, : architecture.actor_param_count].square()
    layer_mean_squares = torch.zeros_like(params)
    for layer in architecture.layout.layers:
        if layer.end <= architecture.actor_param_count:
            columns = slice(layer.offset, layer.end)
            layer_mean_squares[:, columns] = actor_squares[:, columns].mean()
    return (layer_mean_squares / actor_squares.mean()).sqrt()


def sample_population(
    context: RunContext, mean: Tensor, settings: PerturbSettings, scales: Tensor | None = None
) -> Tensor:
    """Sample candidates θ_i = θ + σ ε_i, with ε_i from a standard normal distribution.

    Args:
        context: The run's context.
        mean: The mean θ of the search distribution, of shape `[1, P]`.
        settings: The population size, σ² and whether to use mirrored (antithetic) sampling.
        scales: Per-parameter factors on σ, of shape `[1, P]`.

    Returns:
        The population, of shape `[settings.population, P]`.
    """
    # `noise_seeds` takes the mean as the first row, and multiplies the noise by all further rows.
    mean_and_scales = mean
    if scales is not None:
        mean_and_scales = torch.cat([mean_and_scales, scales])
    if settings.scale_noise:
        size_scales = compute_noise_scales(context.architecture.layout, context.device)
        mean_and_scales = torch.cat([mean_and_scales, size_scales])
    if context.architecture.batch_norm_slices:
        weight_mask = create_weight_mask(context.architecture, context.device)
        mean_and_scales = torch.cat([mean_and_scales, weight_mask])
    sigma = math.sqrt(settings.sigma2)
    generator = context.rng.torch

    spec = None
    if context.executor.is_remote and mean.is_cpu:
        spec = noise_seeds.PerturbationSpec(
            mean_and_scales.numpy().copy(),
            settings.population,
            sigma,
            mirrored=settings.mirrored,
            generator_state=generator.get_state().numpy().tobytes(),
        )
    population = noise_seeds.sample_population(
        mean_and_scales, settings.population, sigma, mirrored=settings.mirrored, generator=generator
    )
    if spec is not None:
        context.record_perturbation(population, spec)
    return population
