"""The code that runs inside a Dask worker: one subprocess for each of its threads.

Because the envs run in subprocesses, an env can neither block nor crash the Dask worker, each run
has a separate copy of the user's modules, and Dask handles only bytes. A subprocess holds no state
that a later task cannot reconstruct.
"""

import io
import pickle
import shutil
import tempfile
import threading
import zipfile
from collections import defaultdict
from functools import partial

from hybrid_search._utils.processes import Worker
from hybrid_search.errors import ClusterError, InfrastructureError
from hybrid_search.rollouts.executors.dask.versions import (
    create_version_reader,
    describe_version_mismatch,
)

_IDLE_TIMEOUT_SECONDS = 600
"""An idle process is closed after this time, because a run that was killed cannot close it."""
_MAX_ATTEMPTS = 3
"""The number of times that a task is tried if its process dies."""

_idle_processes: defaultdict[str, list[WorkerProcess]] = defaultdict(list)
"""The idle processes by run ID. A run has an entry from its first task until it is closed."""
_idle_processes_lock = threading.Lock()


def _create_remote_runner(code_directory: str) -> object:
    # Only the subprocess imports the envs and the kernels. The Dask worker does not.
    from hybrid_search.rollouts.executors.dask.remote_runner import RemoteRunner

    return RemoteRunner(code_directory)


class WorkerProcess:
    """A subprocess that holds a `RemoteRunner` for one run.

    Attributes:
        worker: The subprocess.
        affinity_keys: The keys of the sampler shards that it has run.
    """

    def __init__(self, run_id: str) -> None:
        """Start the subprocess, with a temporary directory for the user's modules."""
        self._run_id = run_id
        self._code_directory = tempfile.mkdtemp(prefix="hybrid-search-")
        self.worker = Worker(partial(_create_remote_runner, self._code_directory))
        self.affinity_keys: set[str] = set()
        self._loaded_bundle_ids: set[str] = set()
        self._idle_timer: threading.Timer | None = None

    @classmethod
    def acquire(cls, run_id: str, affinity_key: str) -> WorkerProcess:
        """Take one of the run's idle processes, or start a new one.

        It prefers the process that has run `affinity_key`, and then the one with the fewest keys.
        """

        def get_preference(process: WorkerProcess) -> tuple[bool, int]:
            return affinity_key in process.affinity_keys, -len(process.affinity_keys)

        with _idle_processes_lock:
            idle_processes = _idle_processes[run_id]
            if idle_processes:
                process = max(idle_processes, key=get_preference)
                idle_processes.remove(process)
                process._cancel_idle_timer()
                return process
        return cls(run_id)

    def release(self) -> None:
        """Mark the process as idle, or close it if it has died or its run has been closed."""
        with _idle_processes_lock:
            if self.worker.is_alive and self._run_id in _idle_processes:
                _idle_processes[self._run_id].append(self)
                self._idle_timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self._close_if_idle)
                self._idle_timer.daemon = True
                self._idle_timer.start()
                return
        self.close()

    def load_bundle(self, bundle_id: str, pickled_bundle: bytes) -> None:
        """Extract the user's modules and create the bundle's runner, unless that is already done.

        Raises:
            ClusterError: If this machine's versions or env differ from the training process's.
        """
        if bundle_id in self._loaded_bundle_ids:
            return
        client_versions, archive, pickled_spec = pickle.loads(pickled_bundle)
        read_versions = create_version_reader()
        mismatch = describe_version_mismatch(client_versions, read_versions(list(client_versions)))
        if mismatch:
            raise ClusterError(f"a worker has joined the cluster on which {mismatch}.")
        with zipfile.ZipFile(io.BytesIO(archive)) as zip_file:
            zip_file.extractall(self._code_directory)
        self.worker.call_method("load_runner", bundle_id, pickled_spec)
        self._loaded_bundle_ids.add(bundle_id)

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _close_if_idle(self) -> None:
        with _idle_processes_lock:
            if self not in _idle_processes.get(self._run_id, ()):
                return
            _idle_processes[self._run_id].remove(self)
        self.close()

    def close(self) -> None:
        """End the subprocess, and delete its copy of the user's modules."""
        self._cancel_idle_timer()
        self.worker.close()
        shutil.rmtree(self._code_directory, ignore_errors=True)


def run_task(
    run_id: str,
    bundle_id: str,
    affinity_key: str,
    pickled_bundle: bytes,
    pickled_shared_data: bytes,
    pickled_task: bytes,
) -> bytes:
    """Run a task in one of the run's subprocesses, and retry it if the subprocess dies.

    Args:
        run_id: The ID of the `ClusterConnection`.
        bundle_id: The ID of the code bundle.
        affinity_key: The key of the sampler shard that the task continues, or an empty string.
        pickled_bundle: The uploaded bundle, which is loaded only on its first use.
        pickled_shared_data: The argument that all tasks of the batch share.
        pickled_task: The task.

    Returns:
        The task's pickled result.

    Raises:
        HybridSearchError: If the task raises an exception, or its subprocess dies on every attempt.
    """
    remaining_attempts = _MAX_ATTEMPTS
    while True:
        remaining_attempts -= 1
        process = WorkerProcess.acquire(run_id, affinity_key)
        try:
            if affinity_key:
                process.affinity_keys.add(affinity_key)
            process.load_bundle(bundle_id, pickled_bundle)
            return process.worker.call_method(
                "run_task", bundle_id, pickled_shared_data, pickled_task
            )
        except InfrastructureError:
            if process.worker.is_alive or not remaining_attempts:
                raise
        finally:
            process.release()


def close_run_processes(run_id: str) -> None:
    """Close a run's idle processes. A busy one is closed when its task ends."""
    with _idle_processes_lock:
        processes = _idle_processes.pop(run_id, [])
    for process in processes:
        process.close()
