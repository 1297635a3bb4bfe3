"""One step of Adam, RMSprop or SGD on a range of a flat parameter vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_search._kernels import optimizer_rules
from hybrid_search._kernels.jit import device_function, inline_function
from hybrid_search._kernels.optimizer_rules import ADAM, RMSPROP
from hybrid_search._kernels.simd import (
    SIMD_WIDTH,
    load_scalar,
    load_vector,
    masked_load,
    masked_store,
)

_compute_adam_update = inline_function(optimizer_rules.compute_adam_update)
_compute_rmsprop_update = inline_function(optimizer_rules.compute_rmsprop_update)
_compute_sgd_update = inline_function(optimizer_rules.compute_sgd_update)

PARAMETER_FIELDS = (
    # An index into `OPTIMIZER_NAMES`.
    ("optimizer", np.int64),
    # Addresses of vectors with one float per parameter. Only Adam has `moment1`.
    ("params", np.int64),
    ("moment0", np.int64),
    ("moment1", np.int64),
    # The address of a moving average of `params`, or 0 for none, and the rate at which it follows.
    ("average", np.int64),
    ("average_rate", np.float32),
)
"""The fields of a record that `apply_optimizer_step` updates."""


def get_parameter_fields(
    params: np.ndarray, moments: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Map the names in `PARAMETER_FIELDS` to `params` and to its one or two `moments`."""
    return dict(zip(("params", "moment0", "moment1"), (params, *moments), strict=False))


@device_function
def apply_optimizer_step(
    vector: Any, gradients: int, gradient_scale: np.float32, hyperparams: int, start: int, end: int
) -> None:
    """Update the parameters from `start` to `end`, their moments and their moving average.

    Args:
        vector: A record with the `PARAMETER_FIELDS`.
        gradients: The address of the gradient. It must be readable for `SIMD_WIDTH` floats past
            `end`.
        gradient_scale: A factor on the gradient.
        hyperparams: The address of `MAX_HYPERPARAM_COUNT` float32 values, which start with the
            arguments of the optimizer's rule.
        start: The index of the first parameter.
        end: The index after the last parameter.
    """
    # Reading these once keeps them in registers. A store in the loop might alias the record.
    params = vector.params
    moments0 = vector.moment0
    moments1 = vector.moment1
    averages = vector.average
    average_rate = vector.average_rate
    optimizer = vector.optimizer
    step_size = load_scalar(hyperparams, 0)
    hyperparam1 = load_scalar(hyperparams, 1)
    hyperparam2 = load_scalar(hyperparams, 2)
    hyperparam3 = load_scalar(hyperparams, 3)

    index = start
    while index < end:
        remaining_count = end - index
        gradient = load_vector(gradients, index, SIMD_WIDTH) * gradient_scale
        moment0 = masked_load(moments0, index, SIMD_WIDTH, remaining_count)
        if optimizer == ADAM:
            moment1 = masked_load(moments1, index, SIMD_WIDTH, remaining_count)
            update, moment0, moment1 = _compute_adam_update(
                gradient, moment0, moment1, step_size, hyperparam1, hyperparam2, hyperparam3
            )
            masked_store(moments1, index, moment1, remaining_count)
        elif optimizer == RMSPROP:
            update, moment0 = _compute_rmsprop_update(
                gradient, moment0, step_size, hyperparam1, hyperparam2
            )
        else:
            update, moment0 = _compute_sgd_update(gradient, moment0, step_size, hyperparam1)
        masked_store(moments0, index, moment0, remaining_count)
        new_params = masked_load(params, index, SIMD_WIDTH, remaining_count) - update
        masked_store(params, index, new_params, remaining_count)
        if averages:
            average = masked_load(averages, index, SIMD_WIDTH, remaining_count)
            average += average_rate * (new_params - average)
            masked_store(averages, index, average, remaining_count)
        index += SIMD_WIDTH
