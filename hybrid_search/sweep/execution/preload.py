"""The module that the fork server imports, so that a sweep's workers start ready to train."""

from contextlib import suppress

from hybrid_search._utils.console import configure_process, suspend_gc_for_imports

configure_process()

# Ctrl-C reaches the fork server too, but it is the sweep's process that handles it.
with suppress(KeyboardInterrupt), suspend_gc_for_imports():
    import hybrid_search.sweep.execution.job
    import hybrid_search.training.trainer  # noqa: F401
    from hybrid_search._kernels.jit import initialize_numba

    initialize_numba()
