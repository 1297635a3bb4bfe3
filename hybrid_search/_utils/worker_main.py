"""The child side of `processes.Worker`: the request loop and the cleanup on exit."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from hybrid_search._utils.console import configure_process
from hybrid_search.errors import (
    ConfigError,
    HybridSearchError,
    InfrastructureError,
    WorkerError,
    convert_exit_to_error,
    convert_transient_error,
    format_error,
    is_infrastructure_error,
)

PARENT_ONLY_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""A job scheduler sends these to all of a job's processes. The parent decides when workers end."""

_ORPHAN_GRACE_SECONDS = 5
_IMPORT_FILE_NAME = "<frozen importlib._bootstrap>"


def check_not_imported_by_worker() -> None:
    """Raise `ConfigError` if the caller is a module that a worker process is importing.

    Such a module would start a run in every worker, and each of those runs further workers.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    is_worker = any(code.co_qualname == "_RequestHandler.handle_request" for code in codes)
    if is_worker and any(code.co_filename == _IMPORT_FILE_NAME for code in codes):
        module_file = next(code.co_filename for code in codes if code.co_name == "<module>")
        raise ConfigError(
            f"{module_file} starts training when a worker process imports it. Put that call under "
            '`if __name__ == "__main__":`.'
        )


class _RequestHandler:
    """Creates the worker's target object on the first request, and calls its methods."""

    def __init__(self) -> None:
        self.pickled_factory = b""
        self._target: Any = None

    def handle_request(
        self, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return the method's result, or the `HybridSearchError` that the parent must raise."""
        try:
            with convert_exit_to_error():
                if self._target is None:
                    self._target = pickle.loads(self.pickled_factory)()
                return getattr(self._target, method_name)(*args, **kwargs)
        except HybridSearchError as error:
            return convert_transient_error(error)
        except Exception as error:
            if is_infrastructure_error(error):
                return InfrastructureError(format_error(error))
            return WorkerError(f"a worker process raised:\n{traceback.format_exc().rstrip()}")
        finally:
            sys.stdout.flush()

    def close(self) -> None:
        """Close the target object, if it exists and has a `close` method."""
        close_target = getattr(self._target, "close", None)
        if close_target:
            close_target()


def _kill_process_group() -> None:
    os.killpg(0, signal.SIGKILL)


def _exit_with_parent(parent_pipe: Connection) -> None:
    """Wait for the parent to exit, then interrupt the main thread, and finally kill the group."""
    parent_pipe.poll(None)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    _kill_process_group()


def _ignore_signals(*signal_numbers: int) -> None:
    """Install no-op handlers. Unlike `SIG_IGN`, programs that an env starts do not inherit them."""
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda *_: None)
        signal.siginterrupt(signal_number, False)  # noqa: FBT003


def _isolate_child_processes(connection: Connection) -> None:
    """Keep the connection and the no-op signal handlers out of processes that an env starts.

    A child that held the connection open would hide this process's death from the parent.
    """

    def reset_forked_child() -> None:
        connection.close()
        for signal_number in PARENT_ONLY_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)

    os.set_inheritable(connection.fileno(), False)  # noqa: FBT003
    os.register_at_fork(after_in_child=reset_forked_child)


def serve_requests(connection: Connection, parent_pipe: Connection) -> None:
    """Answer the parent's requests, and then kill this process group. It never returns.

    Args:
        connection: Delivers the pickled factory, then `(method_name, args, kwargs)` requests, and
            finally None. One reply is sent for each request.
        parent_pipe: Reaches end-of-file when the parent exits.
    """
    # In a separate process group, Ctrl-C reaches only the parent, which needs its workers to
    # finish the current iteration.
    os.setpgid(0, 0)
    configure_process()
    _ignore_signals(*PARENT_ONLY_SIGNALS)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _isolate_child_processes(connection)

    handler = _RequestHandler()
    try:
        with suppress(EOFError, OSError, KeyboardInterrupt):
            threading.Thread(target=_exit_with_parent, args=(parent_pipe,), daemon=True).start()
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            handler.pickled_factory = connection.recv_bytes()
            while request := connection.recv():
                method_name, args, kwargs = request
                connection.send(handler.handle_request(method_name, args, kwargs))
    finally:
        try:
            _ignore_signals(signal.SIGINT)
            connection.close()
            handler.close()
            sys.stdout.flush()
        finally:
            # Killing the group also ends any compiler or external simulator that the env started.
            # A normal interpreter shutdown would only delay the parent.
            _kill_process_group()


if __name__ == "__main__":
    serve_requests(
        connection=Connection(int(sys.argv[1])),
        parent_pipe=Connection(int(sys.argv[2]), writable=False),
    )
