"""SAC's policy distribution, the critics' target and their loss, as pure functions."""

from torch import Tensor

from hybrid_search.learners.sac.critic import (
    MAX_ATOM_VALUE,
    CriticLayout,
    compute_q_values,
    create_atoms,
)
from hybrid_search.networks.distributions import LOG_SQRT_2PI

JACOBIAN_EPS = 1e-6
"""It keeps the logarithm of the derivative of tanh finite at saturation."""


def sample_squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Compute a = tanh(μ + σ ε) and log π(a | s), both differentiable in μ and σ.

    Args:
        mean: `[batch, action_size]` means μ before tanh.
        log_std: `[batch, action_size]`.
        noise: `[batch, action_size]` standard normal ε.

    Returns:
        The `[batch, action_size]` actions, and their `[batch]` log-probabilities.
    """
    actions = (mean + log_std.exp() * noise).tanh()
    gaussian_log_prob = -0.5 * noise.square() - log_std - LOG_SQRT_2PI
    log_jacobian = (1 - actions.square() + JACOBIAN_EPS).log()
    return actions, (gaussian_log_prob - log_jacobian).sum(-1)


def compute_critic_target(
    layout: CriticLayout, next_outputs: Tensor, soft_rewards: Tensor, discounts: Tensor
) -> Tensor:
    """Apply the Bellman operator to the target critic that predicts the lower value.

    Args:
        layout: The critics' layout.
        next_outputs: `[2, batch, outputs]` outputs of the target critics after the transition.
        soft_rewards: `[batch]` rewards plus the discounted entropy bonus of the next action.
        discounts: `[batch]` factors on the next value.

    Returns:
        `[batch, atom_count]` probabilities, or `[batch, 1]` values.
    """
    first_values, second_values = compute_q_values(layout, next_outputs)
    lower_outputs = next_outputs[0].where((first_values <= second_values)[:, None], next_outputs[1])
    if not layout.is_categorical:
        return soft_rewards[:, None] + discounts[:, None] * lower_outputs

    # Each shifted atom divides its probability between the two atoms beside it (Bellemare et al.,
    # 2017). A matrix product does that deterministically on every device, unlike `scatter_add`.
    atoms = create_atoms(next_outputs)
    atom_spacing = 2 * MAX_ATOM_VALUE / (len(atoms) - 1)
    shifted_atoms = soft_rewards[:, None] + discounts[:, None] * atoms
    distances = shifted_atoms.clamp(-MAX_ATOM_VALUE, MAX_ATOM_VALUE)[..., None] - atoms
    projection = distances.abs_().div_(-atom_spacing).add_(1).relu_()
    return (lower_outputs.softmax(-1)[:, None] @ projection).squeeze(1)


def compute_critic_loss(layout: CriticLayout, outputs: Tensor, target: Tensor) -> Tensor:
    """Return the sum over both critics of the mean cross-entropy, or of half the squared error."""
    if layout.is_categorical:
        losses = -target * outputs.log_softmax(-1)
    else:
        losses = 0.5 * (outputs - target).square()
    return losses.sum() / len(target)
