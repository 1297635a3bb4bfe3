"""The decorators that compile kernels and the functions that kernels call."""

from collections.abc import Callable
from typing import Any

import numba
from numba import extending, types
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target

from hybrid_search._kernels.cache import enable_cache

intrinsic: Any = extending.intrinsic(prefer_literal=True)
"""Decorates a function that emits LLVM IR. Constant arguments have Numba's literal types."""


class _KernelCompiler(Compiler):
    """Compiles at optimization level 1, without LLVM's loop vectorizer.

    Kernels use explicit SIMD, so the vectorizer would only add a prologue to every short loop.
    """

    def compile_extra(self, func: Callable) -> Any:
        """Compile `func`, and then restore the user's Numba configuration."""
        config: Any = numba.config
        original_loop_vectorize = config.LOOP_VECTORIZE
        original_optimization_level = config.OPT
        config.LOOP_VECTORIZE = False
        config.OPT = type(config.OPT)(1)
        try:
            return super().compile_extra(func)
        finally:
            config.LOOP_VECTORIZE = original_loop_vectorize
            config.OPT = original_optimization_level


_JIT_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    # Kernels allocate nothing, so reference counting (NRT) would only slow down their slicing.
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "pipeline_class": _KernelCompiler,
}


def kernel(function: Callable) -> Callable:
    """Compile a function that Python calls. It is cached on disk and releases the GIL.

    Args:
        function: A function that allocates no arrays, and is called with one signature only.

    Returns:
        A Numba dispatcher, which compiles or loads the function at its first call.
    """
    return enable_cache(numba.njit(nogil=True, **_JIT_OPTIONS)(function), is_standalone=True)


def device_function(function: Callable) -> Callable:
    """Compile a function that only kernels call, and return its Numba dispatcher."""
    return _create_internal_dispatcher(function, force_inline=False)


def inline_function(function: Callable) -> Callable:
    """Compile a function that LLVM inlines into the kernels that call it."""
    return _create_internal_dispatcher(function, force_inline=True)


def _create_internal_dispatcher(function: Callable, *, force_inline: bool) -> Callable:
    """Create a dispatcher that has no Python entry point and ignores literal argument types."""
    options: dict[str, Any] = _JIT_OPTIONS | {
        "forceinline": force_inline,
        "no_cpython_wrapper": True,
    }
    dispatcher: Any = numba.njit(**options)(function)
    get_literal_call_template = dispatcher.get_call_template

    # Numba would otherwise compile the function again for each constant that it receives.
    def get_call_template(argument_types: Any, keyword_types: Any) -> Any:
        plain_types = [types.unliteral(argument_type) for argument_type in argument_types]
        return get_literal_call_template(plain_types, keyword_types)

    dispatcher.get_call_template = get_call_template
    return dispatcher


def initialize_numba() -> None:
    """Load Numba's runtime library, so that the first compiled env does not have to."""
    cpu_target.target_context.refresh()
