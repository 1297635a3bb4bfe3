"""The update rules of Adam, RMSprop and SGD, which tests pin to `torch.optim`.

The same functions run on torch tensors and, once compiled, on the kernels' SIMD vectors. Each
returns the update to subtract from the parameters, followed by the new moments. Moments that are
tensors are also changed in place.
"""

from typing import Any

OPTIMIZER_NAMES = ("adam", "rmsprop", "sgd")
ADAM, RMSPROP, SGD = range(len(OPTIMIZER_NAMES))

MAX_HYPERPARAM_COUNT = 4
"""The most hyperparameters that a rule takes after its moments."""


def compute_adam_update(
    gradient: Any,
    first_moment: Any,
    second_moment: Any,
    step_size: Any,
    first_moment_rate: Any,
    second_moment_rate: Any,
    eps: Any,
) -> tuple[Any, Any, Any]:
    """Apply Adam (Kingma and Ba, 2015), with the bias correction folded into two hyperparameters.

    Args:
        gradient: The gradient g.
        first_moment: m, which becomes m + (1 − β₁)(g − m).
        second_moment: v, which becomes v + (1 − β₂)(g² − v).
        step_size: The learning rate times √(1 − β₂ᵗ) / (1 − β₁ᵗ).
        first_moment_rate: 1 − β₁.
        second_moment_rate: 1 − β₂.
        eps: ε times √(1 − β₂ᵗ).

    Returns:
        The update `step_size * m / (√v + eps)`, m and v.
    """
    first_moment += first_moment_rate * (gradient - first_moment)
    second_moment += second_moment_rate * (gradient * gradient - second_moment)
    return step_size * first_moment / (second_moment.sqrt() + eps), first_moment, second_moment


def compute_rmsprop_update(
    gradient: Any, second_moment: Any, step_size: Any, second_moment_rate: Any, eps: Any
) -> tuple[Any, Any]:
    """Apply RMSprop.

    Args:
        gradient: The gradient g.
        second_moment: v, which becomes v + `second_moment_rate` (g² − v).
        step_size: The learning rate.
        second_moment_rate: 1 minus the decay `alpha`.
        eps: The constant in the denominator.

    Returns:
        The update `step_size * g / (√v + eps)`, and v.
    """
    second_moment += second_moment_rate * (gradient * gradient - second_moment)
    return step_size * gradient / (second_moment.sqrt() + eps), second_moment


def compute_sgd_update(
    gradient: Any, velocity: Any, step_size: Any, momentum: Any
) -> tuple[Any, Any]:
    """Apply SGD with momentum.

    Args:
        gradient: The gradient g.
        velocity: b, which becomes `momentum` b + g.
        step_size: The learning rate.
        momentum: The decay of the velocity.

    Returns:
        The update `step_size * b`, and b.
    """
    velocity *= momentum
    velocity += gradient
    return step_size * velocity, velocity
