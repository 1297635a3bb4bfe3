"""Elementary functions and activations of SIMD vectors, since the C library's are scalar."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from hybrid_search._kernels.constants import ELU, RELU, TANH
from hybrid_search._kernels.jit import inline_function
from hybrid_search._kernels.simd import exp2_integer, fma, rint, select_less

type _Coefficients = tuple[np.float32, ...]


def _expand_tanh_fraction(depth: int) -> tuple[_Coefficients, _Coefficients]:
    """Expand Lambert's continued fraction tanh(x) / x = 1 / (1 + x² / (3 + x² / (5 + …))).

    Args:
        depth: The number of terms of the continued fraction.

    Returns:
        The numerator and the denominator as polynomials in x², with the highest power first.
    """
    numerator = np.array([1.0])
    denominator = np.array([2.0 * depth - 1])
    for odd_number in range(2 * depth - 3, 0, -2):
        next_denominator = polynomial.polyadd(
            odd_number * denominator, polynomial.polymulx(numerator)
        )
        numerator = denominator
        denominator = next_denominator
    scale = denominator[0]
    return (
        tuple(np.float32(coefficient / scale) for coefficient in numerator[::-1]),
        tuple(np.float32(coefficient / scale) for coefficient in denominator[::-1]),
    )


# `_evaluate_polynomial` takes degree 6, which is what a depth of 13 gives.
_TANH_NUMERATOR, _TANH_DENOMINATOR = _expand_tanh_fraction(depth=13)
_TANH_SATURATION = 8.0

_EXP_TAYLOR_COEFFICIENTS = tuple(
    np.float32(1 / math.factorial(power)) for power in range(6, -1, -1)
)
# These bounds keep the exponent within the range of `exp2_integer`.
_MIN_EXP_ARGUMENT = -88.0
_MAX_EXP_ARGUMENT = 89.0
_LOG_2 = math.log(2)
_LOG_2_ROUNDING_ERROR = _LOG_2 - float(np.float32(_LOG_2))


@inline_function
def clamp(x: Any, low: float, high: float) -> Any:
    """Limit each element of the vector `x` to `[low, high]`. A NaN stays NaN."""
    return select_less(x, low, low, select_less(high, x, high, x))


@inline_function
def _evaluate_polynomial(x: Any, coefficients: _Coefficients) -> Any:
    """Evaluate a polynomial of degree 6, with the highest power first, by Horner's rule."""
    value = coefficients[0] * x + coefficients[1]
    value = value * x + coefficients[2]
    value = value * x + coefficients[3]
    value = value * x + coefficients[4]
    value = value * x + coefficients[5]
    return value * x + coefficients[6]


@inline_function
def tanh(x: Any) -> Any:
    """Compute tanh of each element of the vector `x`, with an absolute error below 1e-6."""
    x = clamp(x, -_TANH_SATURATION, _TANH_SATURATION)
    numerator = x * _evaluate_polynomial(x * x, _TANH_NUMERATOR)
    return numerator / _evaluate_polynomial(x * x, _TANH_DENOMINATOR)


@inline_function
def exp(x: Any) -> Any:
    """Compute exp of each element of the vector `x`.

    It uses exp(x) = 2ⁿ exp(x − n log 2). The relative error is below 3e-7 for |x| ≤ 87.
    """
    x = clamp(x, _MIN_EXP_ARGUMENT, _MAX_EXP_ARGUMENT)
    exponent = rint(x * (1 / _LOG_2))
    remainder = fma(exponent, -_LOG_2, x) - exponent * _LOG_2_ROUNDING_ERROR
    return _evaluate_polynomial(remainder, _EXP_TAYLOR_COEFFICIENTS) * exp2_integer(exponent)


@inline_function
def apply_activation(activation: int, x: Any) -> tuple[Any, Any]:
    """Apply an activation function to a vector.

    Args:
        activation: `RELU`, `TANH`, `ELU` or `SILU`.
        x: The pre-activations.

    Returns:
        The function's value and its derivative at `x`.
    """
    if activation == RELU:
        return select_less(x, 0.0, 0.0, x), select_less(0.0, x, 1.0, 0.0)
    if activation == TANH:
        value = tanh(x)
        return value, 1.0 - value * value
    # ELU and SiLU share one inlined copy of `exp`.
    exponential = exp(x if activation == ELU else 0.0 - x)
    if activation == ELU:
        return select_less(0.0, x, x, exponential - 1.0), select_less(0.0, x, 1.0, exponential)
    sigmoid = 1.0 / (1.0 + exponential)
    return x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))
