"""One run's connection to a Dask scheduler: uploading code, running jobs and detecting failures."""

import logging
import pickle
import platform
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid_search._utils.imports import import_extra
from hybrid_search.errors import (
    ClusterError,
    ConfigError,
    HybridSearchError,
    InfrastructureError,
    format_error,
)
from hybrid_search.rollouts.executors.dask.dispatch import Job, JobDispatcher
from hybrid_search.rollouts.executors.dask.versions import (
    Versions,
    create_version_reader,
    describe_version_mismatch,
)

if TYPE_CHECKING:  # The public API imports this module, and must not import Gymnasium with it.
    from hybrid_search.rollouts.executors.dask.packaging import CodeBundle

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 10
_MAX_INLINE_BYTES = 2**16
"""Smaller shared data is sent with each job, which is faster than a transfer between workers."""
_ID_BYTE_COUNT = 8

_user_clients: dict[str, Any] = {}
"""The clients that `use_client` has registered, by scheduler address."""


@contextmanager
def use_client(client: Any) -> Iterator[str]:
    """Make runs in this process use the user's Dask client, which they do not close.

    Args:
        client: A connected `distributed.Client`.

    Yields:
        The scheduler's address, which is the value for the setting `cluster`.

    Raises:
        ConfigError: If `client` is not a connected client.
    """
    scheduler = getattr(client, "scheduler", None)
    address = getattr(scheduler, "address", None)
    if not address:
        raise ConfigError(f"cluster={client!r} must be an address or a connected Dask Client.")
    _user_clients[address] = client
    try:
        yield address
    finally:
        _user_clients.pop(address, None)


@contextmanager
def _open_client(distributed: ModuleType, address: str) -> Iterator[Any]:
    """Connect a client of this run's own, and silence Dask's loggers until it is closed.

    Dask would log a traceback for each message that a lost scheduler does not receive.
    """
    with ExitStack() as stack:
        for dask_logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(dask_logger.setLevel, dask_logger.level)
            dask_logger.setLevel(logging.CRITICAL)
        try:
            client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ConfigError(
                f"cluster={address}: no Dask scheduler could be reached ({error}). Check the "
                "address and Dask's TLS settings, or set cluster=null."
            ) from None
        try:
            yield client
        finally:
            with suppress(Exception):
                client.close(_CLOSE_TIMEOUT_SECONDS)


def _create_remote_function(function_name: str) -> Callable:
    """Return a proxy for a function of `worker_processes`.

    The proxy is pickled by value, so the scheduler does not need this package.
    """

    def call_worker_function(*args: Any) -> Any:
        import importlib

        module = importlib.import_module("hybrid_search.rollouts.executors.dask.worker_processes")
        return getattr(module, function_name)(*args)

    # Dask names tasks after their function, in its logs and on its dashboard.
    call_worker_function.__name__ = "hybrid_search"
    return call_worker_function


def _get_minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _check_versions(client_versions: Versions, versions_by_worker: dict[str, Versions]) -> None:
    for worker, worker_versions in versions_by_worker.items():
        mismatch = describe_version_mismatch(client_versions, worker_versions)
        if mismatch:
            raise ConfigError(
                f"the worker {worker} differs from this machine: {mismatch}. Install the same "
                "versions on both."
            )


class BundleHandle(NamedTuple):
    """A `CodeBundle` that has been uploaded to the cluster.

    Attributes:
        bundle_id: A random ID, under which workers cache the bundle's runner.
        future: The Dask future of the pickled tuple `(versions, archive, pickled_spec)`.
    """

    bundle_id: str
    future: Any


class ClusterConnection:
    """One run's use of a Dask client.

    If the scheduler is lost, every method except `close` raises `ClusterError`.

    Attributes:
        address: The scheduler's address.
    """

    def __init__(self, address: str) -> None:
        """Connect to the scheduler, or take the client that `use_client` registered for it.

        Args:
            address: The scheduler's address, such as `tls://10.0.0.1:8786`.

        Raises:
            ConfigError: If Dask is not installed, or the scheduler cannot be reached.
        """
        distributed = import_extra("distributed", "cluster", "The setting `cluster`")
        self.address = address
        self._run_id = secrets.token_hex(_ID_BYTE_COUNT)
        self._exit_stack = ExitStack()
        if address in _user_clients:
            self._client = _user_clients[address]
        else:
            self._client = self._exit_stack.enter_context(_open_client(distributed, address))
        self._placeholder_future: Any = None
        self._thread_counts: dict[str, int] = {}
        self._last_poll_time: float | None = None
        self._worker_affinity: dict[str, str] = {}
        self._is_lost = False
        self._is_closed = False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the exceptions of Dask into `InfrastructureError` and `ClusterError`."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                yield
        except HybridSearchError:
            raise
        except Exception as error:
            if type(error).__name__ == "KilledWorker":
                raise InfrastructureError(
                    "several workers of the cluster died on one job"
                ) from None
            self._is_lost = True
            raise ClusterError(
                f"the Dask scheduler at {self.address} was lost ({format_error(error):.200}). "
                "To continue, give another with cluster=ADDRESS, or cluster=null for this machine."
            ) from None

    def _poll_workers(self) -> None:
        """Refresh the workers' thread counts, at most once in each poll interval."""
        last_poll_time = self._last_poll_time
        if (
            last_poll_time is not None
            and time.monotonic() - last_poll_time <= _POLL_INTERVAL_SECONDS
        ):
            return
        if self._client.status != "running":
            raise ConnectionError(f"the client is {self._client.status}")
        was_waiting = last_poll_time is not None and not self._thread_counts
        self._thread_counts = self._client.nthreads()
        self._last_poll_time = time.monotonic()
        if not self._thread_counts and not was_waiting:
            logger.warning(f"Waiting for a worker to join {self.address}.")
            # An adaptive cluster starts a worker only for a task, and keeps the one that holds
            # the task's result.
            self._placeholder_future = self._upload_bytes(b"")

    def get_thread_count(self) -> int:
        """Return the number of jobs that the cluster can run at once. Wait until it is positive."""
        with self._translate_errors():
            self._poll_workers()
            while not self._thread_counts:
                time.sleep(_POLL_INTERVAL_SECONDS)
                self._poll_workers()
        return sum(self._thread_counts.values())

    def upload_bundle(self, bundle: CodeBundle, packages: list[str]) -> BundleHandle:
        """Check the workers' software versions, and upload the user's code.

        Args:
            bundle: The env and the user's modules.
            packages: The distributions whose versions must be the same on every worker.

        Returns:
            The handle to pass to `run_jobs`.

        Raises:
            ConfigError: If a worker has another version of Python, of a package or of this one.
        """
        self.get_thread_count()
        read_versions = create_version_reader()
        client_versions = read_versions(packages)
        with self._translate_errors():
            # This comes first, because another Python could not unpickle `read_versions`.
            self._check_python_versions()
            versions_by_worker = self._client.run(read_versions, packages, on_error="ignore")
            _check_versions(client_versions, versions_by_worker)
            # Only built-in types, which a Dask worker loads without importing Gymnasium.
            pickled_bundle = pickle.dumps((client_versions, bundle.archive, bundle.pickled_spec))
            future = self._upload_bytes(pickled_bundle)
        return BundleHandle(bundle_id=secrets.token_hex(_ID_BYTE_COUNT), future=future)

    def _check_python_versions(self) -> None:
        worker_reports = self._client.get_versions()["workers"]
        versions_by_worker: dict[str, Versions] = {
            worker: {"Python": _get_minor_version(report["host"]["python"])}
            for worker, report in worker_reports.items()
        }
        client_version = _get_minor_version(platform.python_version())
        _check_versions({"Python": client_version}, versions_by_worker)

    def _upload_bytes(self, data: bytes) -> Any:
        """Store `data` as a task's result, which Dask can recompute, unlike scattered data."""
        return self._client.submit(bytes, data, pure=False)

    def run_jobs(self, bundle: BundleHandle, shared_data: object, jobs: Sequence[Job]) -> list[Any]:
        """Run a batch of jobs, and wait for all of them.

        Args:
            bundle: The code and the env that the jobs use.
            shared_data: The argument that every task receives. It is pickled only once.
            jobs: The jobs, in order of priority.

        Returns:
            The result of each job.

        Raises:
            HybridSearchError: If a task raised an exception, or workers repeatedly died on one.
        """
        run_task = _create_remote_function("run_task")
        self.get_thread_count()
        with self._translate_errors():
            shared_argument: Any = pickle.dumps(shared_data, pickle.HIGHEST_PROTOCOL)
            if len(shared_argument) > _MAX_INLINE_BYTES:
                shared_argument = self._upload_bytes(shared_argument)

            def submit_job(job_index: int, worker: str) -> Any:
                job = jobs[job_index]
                return self._client.submit(
                    run_task,
                    self._run_id,
                    bundle.bundle_id,
                    job.affinity_key,
                    bundle.future,
                    shared_argument,
                    pickle.dumps(job.task, pickle.HIGHEST_PROTOCOL),
                    pure=False,
                    workers=[worker],
                    allow_other_workers=True,
                    priority=-job_index,
                )

            dispatcher = JobDispatcher(jobs, submit_job, self._worker_affinity)
            dispatcher.start_jobs_with_affinity(self._thread_counts)
            while not dispatcher.is_finished:
                dispatcher.start_pending_jobs(self._thread_counts)
                dispatcher.wait_for_job(_POLL_INTERVAL_SECONDS)
                self._poll_workers()
            pickled_results = self._client.gather(dispatcher.get_futures())
        return [pickle.loads(pickled_result) for pickled_result in pickled_results]

    def close(self) -> None:
        """Close this run's processes on the workers, and the client unless it is the user's."""
        if self._is_closed:
            return
        self._is_closed = True
        if not self._is_lost:
            with suppress(Exception):  # Idle worker processes also exit after a timeout.
                self._client.run(
                    _create_remote_function("close_run_processes"),
                    self._run_id,
                    wait=True,
                    on_error="ignore",
                    callback_timeout=_CLOSE_TIMEOUT_SECONDS,
                )
        self._placeholder_future = None
        self._exit_stack.close()
