"""Action distributions, as pure functions of the actor's output.

`dist_params` has the shape `[members, batch, layout.head_size]`. It holds one Bernoulli logit for
each binary action, the logits of each categorical action, and then the mean of each continuous
action's Gaussian. All components of an action are independent.
"""

import functools
import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid_search.envs.actions import ActionLayout

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
MASKED_LOGIT = -1e30
"""The logit of a masked action. It is finite, because its product with a probability of 0 must be
0 and not NaN."""
MAX_UNPENALIZED_MEAN = 1.1
"""It lies slightly outside the action range of ±1, so that a policy can still reach the bounds."""


def apply_action_masks(layout: ActionLayout, dist_params: Tensor, masks: Tensor) -> Tensor:
    """Give zero probability to the invalid categories.

    Args:
        layout: The action layout. If it is not masked, `dist_params` is returned unchanged.
        dist_params: `[..., head_size]`.
        masks: `[..., mask_size]`, which is 0 for an invalid category.

    Returns:
        `[..., head_size]` parameters, with `MASKED_LOGIT` for each invalid category.
    """
    if not layout.is_masked:
        return dist_params
    logits = torch.where(masks != 0, dist_params[..., : layout.mask_size], MASKED_LOGIT)
    if not layout.continuous_dim:
        return logits
    return torch.cat([logits, dist_params[..., layout.mask_size :]], -1)


def compute_log_prob(
    layout: ActionLayout, dist_params: Tensor, log_std: Tensor, actions: Tensor
) -> Tensor:
    """Compute log π(a | s), summed over the components of the action.

    A binary action a with logit z contributes −softplus((1 − 2a) z), a categorical action
    contributes log softmax(z)[a], and a continuous action contributes
    −((a − μ) / σ)² / 2 − log σ − log √(2π).

    Args:
        layout: The action layout.
        dist_params: `[members, batch, head_size]`, after any mask.
        log_std: `[members, 1, continuous_dim]`.
        actions: `[members, batch, layout.size]` flat actions in the network's units.

    Returns:
        `[members, batch]` log-probabilities.
    """
    binary_dim = layout.binary_dim
    continuous_dim = layout.continuous_dim
    terms = []
    if binary_dim:
        signs = 1 - 2 * actions[..., :binary_dim]
        terms.append(-F.softplus(signs * dist_params[..., :binary_dim]).sum(-1))
    for index, logits in enumerate(_split_categorical_logits(layout, dist_params), binary_dim):
        categories = torch.arange(logits.shape[-1], device=dist_params.device)
        is_chosen = actions[..., index, None] == categories
        terms.append(torch.where(is_chosen, logits.log_softmax(-1), 0).sum(-1))
    if continuous_dim:
        residuals = actions[..., -continuous_dim:] - dist_params[..., -continuous_dim:]
        z_scores = residuals * (-log_std).exp()
        terms.append((-0.5 * z_scores.square() - log_std - LOG_SQRT_2PI).sum(-1))
    return functools.reduce(operator.add, terms)


def compute_entropy(layout: ActionLayout, dist_params: Tensor, log_std: Tensor) -> Tensor:
    """Compute the entropy of the action distribution, summed over the components of the action.

    Args:
        layout: The action layout.
        dist_params: `[members, batch, head_size]`, after any mask.
        log_std: `[members, 1, continuous_dim]`.

    Returns:
        `[members, batch]` entropies in nats.
    """
    terms = []
    if layout.binary_dim:
        logits = dist_params[..., : layout.binary_dim]
        terms.append((F.softplus(logits) - logits * logits.sigmoid()).sum(-1))
    for logits in _split_categorical_logits(layout, dist_params):
        log_probs = logits.log_softmax(-1)
        terms.append(-(log_probs.exp() * log_probs).sum(-1))
    if layout.continuous_dim:
        gaussian_entropy = (log_std + 0.5 + LOG_SQRT_2PI).sum(-1)
        terms.append(gaussian_entropy.expand(dist_params.shape[:2]))
    return functools.reduce(operator.add, terms)


def compute_bounds_loss(layout: ActionLayout, dist_params: Tensor) -> Tensor:
    """Compute Σ max(|μ| − `MAX_UNPENALIZED_MEAN`, 0)² over the bounded continuous actions.

    Args:
        layout: The action layout.
        dist_params: `[members, batch, head_size]`.

    Returns:
        `[members, batch]` penalties for means that lie outside the range of their actions.
    """
    first_mean_index = layout.head_size - layout.continuous_dim
    bounded_indices = [
        first_mean_index + index
        for index in range(layout.continuous_dim)
        if index not in layout.unbounded_indices
    ]
    excess = (dist_params[..., bounded_indices].abs() - MAX_UNPENALIZED_MEAN).clamp(min=0)
    return excess.square().sum(-1)


def compute_mode(layout: ActionLayout, dist_params: Tensor) -> Tensor:
    """Return the most likely action.

    Args:
        layout: The action layout.
        dist_params: `[..., head_size]`, after any mask.

    Returns:
        `[..., layout.size]` flat actions in the network's units, with the dtype of `dist_params`.
    """
    components = []
    if layout.binary_dim:
        components.append(dist_params[..., : layout.binary_dim] > 0)
    for logits in _split_categorical_logits(layout, dist_params):
        components.append(logits.argmax(-1, keepdim=True))
    if layout.continuous_dim:
        components.append(dist_params[..., -layout.continuous_dim :])
    return torch.cat([component.to(dist_params.dtype) for component in components], -1)


def _split_categorical_logits(layout: ActionLayout, dist_params: Tensor) -> Sequence[Tensor]:
    """Return a view of the logits of each categorical action."""
    if not layout.category_sizes:
        return ()
    logits = dist_params[..., layout.binary_dim : layout.head_size - layout.continuous_dim]
    return logits.split(layout.category_sizes, -1)
