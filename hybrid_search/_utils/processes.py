"""Long-lived worker processes that never outlive their parent.

A training process cannot fork safely, because torch, EnvPool and W&B have threads, and
`multiprocessing` would re-run the user's script in each worker. Its workers are therefore new
interpreters. A sweep's workers come from a fork server that has imported torch once for all of
them. `worker_main` contains the code that runs inside a worker.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from hybrid_search._utils import worker_main
from hybrid_search.errors import HybridSearchError, InfrastructureError

_SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_MAX_SOCKET_DIRECTORY_LENGTH = 60
"""A Unix socket's path is limited to about 100 bytes, of which `multiprocessing` adds 32."""
_DISCONNECT_TIMEOUT_SECONDS = 3
_CLOSE_TIMEOUT_SECONDS = 60
_DRAIN_CHUNK_BYTES = 2**20


class _ProcessHandle(NamedTuple):
    """A started process, whichever way it was started."""

    pid: int
    wait_for_exit: Callable[[float | None], int | None]
    """Takes a timeout in seconds. Returns the exit status, or None if the process still runs."""


def start_fork_server(preload_module: str) -> None:
    """Start the process from which workers are forked, without waiting for its imports.

    Args:
        preload_module: The module that the fork server imports once for all workers.
    """
    temporary_directory = tempfile.gettempdir()
    if len(os.fsencode(temporary_directory)) > _MAX_SOCKET_DIRECTORY_LENGTH:
        tempfile.tempdir = "/tmp"
        multiprocessing.util.get_temp_dir()  # Creates and caches the socket directory.
        tempfile.tempdir = temporary_directory
    multiprocessing.set_forkserver_preload([preload_module])
    original_values = {name: os.environ.get(name) for name in _SINGLE_THREAD_ENVIRONMENT}
    os.environ.update(_SINGLE_THREAD_ENVIRONMENT)
    try:
        forkserver.ensure_running()
    finally:  # The caller may be a script that imports torch later.
        for name, value in original_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class Worker:
    """A process that holds one object and calls its methods on request.

    Attributes:
        pid: The process ID, which is also the ID of the worker's process group.
        is_alive: False once the worker has been closed or found dead.
        is_busy: Whether the reply to a request is outstanding.
    """

    def __init__(self, factory: Callable[[], object], *, use_fork_server: bool = False) -> None:
        """Start the process.

        Args:
            factory: Creates the object in the worker, on the first request. It is sent with
                cloudpickle.
            use_fork_server: Whether to fork from the fork server instead of starting a new
                interpreter.
        """
        pickled_factory = cloudpickle.dumps(factory)
        self._connection, child_connection = multiprocessing.Pipe()
        # Nothing is written to this pipe. It closes when this process exits, for whatever reason.
        child_pipe_end, self._parent_pipe = multiprocessing.Pipe(duplex=False)
        start_process = _fork_process if use_fork_server else _spawn_process
        with child_connection, child_pipe_end:
            self._process = start_process(child_connection, child_pipe_end)
        self.pid = self._process.pid
        self.is_alive = True
        self.is_busy = False
        self._is_shutdown_requested = False
        with suppress(ConnectionError):
            self._connection.send_bytes(pickled_factory)

    def fileno(self) -> int:
        """Return the file descriptor on which replies arrive."""
        return self._connection.fileno()

    def send_request(self, method_name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a call of the object's method, without waiting for its result."""
        self.is_busy = True
        with suppress(ConnectionError):  # `receive_reply` reports a dead worker.
            self._connection.send((method_name, args, kwargs))

    def receive_reply(self) -> Any:
        """Wait for the result of the outstanding request.

        Returns:
            The method's return value.

        Raises:
            InfrastructureError: If the worker died or ran out of a resource.
            HybridSearchError: If the method raised one. Any other exception becomes a
                `WorkerError`.
        """
        try:
            reply = self._connection.recv()
        except EOFError, OSError:
            self._is_shutdown_requested = True
            exit_status = self.close()
            if exit_status < 0:
                cause = signal.strsignal(-exit_status)
            else:
                cause = f"exit status {exit_status}"
            raise InfrastructureError(f"a worker process died ({cause})") from None
        self.is_busy = False
        if isinstance(reply, HybridSearchError):
            raise reply
        return reply

    def call_method(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the object's method and return its result. It raises as `receive_reply` does."""
        self.send_request(method_name, *args, **kwargs)
        return self.receive_reply()

    def interrupt(self) -> None:
        """Send SIGINT to the worker, if it is alive."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGINT)

    def request_shutdown(self) -> None:
        """Ask the worker to abandon its request and close its object, without waiting for that."""
        if self._is_shutdown_requested:
            return
        self._is_shutdown_requested = True
        if self.is_busy:
            self.interrupt()
        with suppress(OSError):
            self._connection.send(None)

    def close(self) -> int:
        """End the worker and all processes that it started, and return its exit status."""
        if self.is_alive:
            try:
                self.request_shutdown()
                if self._wait_for_disconnect():
                    self._process.wait_for_exit(_CLOSE_TIMEOUT_SECONDS)
            finally:
                self.is_alive = False
                self._kill_process_group()
                self._connection.close()
                self._parent_pipe.close()
        return self._process.wait_for_exit(None) or 0

    def _kill_process_group(self) -> None:
        try:
            os.killpg(self.pid, signal.SIGKILL)
        except ProcessLookupError, PermissionError:
            # A worker that has only just started has no process group yet.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, signal.SIGKILL)

    def _wait_for_disconnect(self) -> bool:
        """Discard replies until the worker closes its connection. Return False on a timeout.

        A worker disconnects before it closes its envs, which distinguishes a slow worker from one
        that hangs.
        """
        try:
            while self._connection.poll(_DISCONNECT_TIMEOUT_SECONDS):
                if not os.read(self.fileno(), _DRAIN_CHUNK_BYTES):
                    return True
        except ConnectionError:
            return True
        return False


def close_workers(workers: Iterable[Worker]) -> None:
    """Close all workers. They shut down concurrently, and an error in one skips no other."""
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
            worker.request_shutdown()


def wait_for_ready(workers: Iterable[Worker], timeout: float | None = None) -> list[Worker]:
    """Wait until at least one worker has a reply ready or has died.

    Args:
        workers: The workers to wait for.
        timeout: The maximum wait in seconds, or None for no limit.

    Returns:
        The workers that are ready or dead. The list is empty after a timeout.
    """
    workers_by_fd = {worker.fileno(): worker for worker in workers}
    ready_fds = wait(list(workers_by_fd), timeout)
    return [worker for fd, worker in workers_by_fd.items() if fd in ready_fds]


def _spawn_process(connection: Connection, parent_pipe: Connection) -> _ProcessHandle:
    """Start a worker as a new interpreter."""
    inherited_fds = [connection.fileno(), parent_pipe.fileno()]
    python_path = os.pathsep.join(entry or "." for entry in sys.path)
    # The worker inherits the mask, so it receives no signal until it has installed its handlers.
    blocked_signals = (signal.SIGINT, *worker_main.PARENT_ONLY_SIGNALS)
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked_signals)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", worker_main.__name__, *map(str, inherited_fds)],
            stdin=subprocess.DEVNULL,
            pass_fds=inherited_fds,
            env={**os.environ, **_SINGLE_THREAD_ENVIRONMENT, "PYTHONPATH": python_path},
            process_group=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)

    def wait_for_exit(timeout: float | None) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        return process.returncode

    return _ProcessHandle(process.pid, wait_for_exit)


def _fork_process(connection: Connection, parent_pipe: Connection) -> _ProcessHandle:
    """Start a worker from the fork server."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=worker_main.serve_requests, args=(connection, parent_pipe))
    # With the main module hidden, the worker does not import it again.
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main_module

    def wait_for_exit(timeout: float | None) -> int | None:
        process.join(timeout)
        return process.exitcode

    assert process.pid is not None
    return _ProcessHandle(process.pid, wait_for_exit)
