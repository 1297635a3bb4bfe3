"""Process-wide configuration of the standard streams and the garbage collector.

The permanent changes apply only to the package's own processes (its commands and workers), never
to a script or notebook that imports it.
"""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_is_process_configured = False


class _BrokenPipeTolerantFile(io.FileIO):
    """A file that redirects its descriptor to the null device once its reader has exited."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), self.fileno())
            return super().write(data)


def configure_process() -> None:
    """Mark this process as the package's own, and make its output tolerate a broken pipe.

    Ctrl-C on `command | tee log` ends `tee` first, and the run must still be able to save its
    checkpoint. After this call, `suspend_gc_for_imports` also freezes the imported objects.
    """
    global _is_process_configured
    _is_process_configured = True
    for stream_name in ("stdout", "stderr"):
        stream = getattr(sys, stream_name)
        if stream is None or stream is not getattr(sys, f"__{stream_name}__"):
            continue
        stream.flush()
        raw_file = _BrokenPipeTolerantFile(stream.fileno(), "w", closefd=False)
        tolerant_stream = io.TextIOWrapper(
            io.BufferedWriter(raw_file),
            encoding=stream.encoding,
            errors="backslashreplace",
            line_buffering=stream.line_buffering or stream.write_through,
        )
        setattr(sys, stream_name, tolerant_stream)


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Disable garbage collection while the block imports large modules.

    Modules are never freed, so scanning their objects wastes time during the import and again at
    exit. If `configure_process` was called, the objects are also excluded from later collections.
    """
    was_gc_enabled = gc.isenabled()
    initial_module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if _is_process_configured and len(sys.modules) > initial_module_count:
            gc.freeze()
        if was_gc_enabled:
            gc.enable()
