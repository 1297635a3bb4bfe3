"""Checks that observations, rewards and actions are finite."""

from typing import NoReturn

import numpy as np

from hybrid_search.envs.observations import PolicyInput
from hybrid_search.errors import DivergenceError


def check_finite(values: np.ndarray, description: str) -> None:
    """Check that an env returned neither NaN nor infinity.

    Args:
        values: The values that the env returned.
        description: What one value is, with its article, such as "a reward".

    Raises:
        DivergenceError: If a value is not finite.
    """
    if not np.isfinite(values).all():
        invalid_value = values[~np.isfinite(values)].flat[0]
        raise DivergenceError(
            f"the env returned {description} that is not finite ({invalid_value})"
        )


def check_finite_observations(inputs: PolicyInput) -> None:
    """Raise `DivergenceError` if a feature or a floating-point pixel is not finite."""
    check_finite(inputs.features, "an observation")
    if inputs.pixels.dtype != np.uint8:
        check_finite(inputs.pixels, "an observation")


def raise_non_finite_action(observations: np.ndarray) -> NoReturn:
    """Raise the error for a policy output that is not finite.

    Args:
        observations: The inputs from which the output was computed.

    Raises:
        DivergenceError: Always. It names the env if `observations` is not finite, and otherwise
            the policy.
    """
    check_finite(observations, "an observation")
    raise DivergenceError("the policy's output is not finite. Lower optimizer.lr or algo.sigma2")
