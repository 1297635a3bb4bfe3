"""Classification and reports of a run's failures, and the limit on retries."""

import time
import traceback

from hybrid_search._utils.retry import path_exists, retry_transient_errors
from hybrid_search._utils.secrets import redact_secrets
from hybrid_search.errors import (
    ClusterError,
    DirectoryLockedError,
    HybridSearchError,
    InfrastructureError,
    StorageError,
    format_error,
    is_infrastructure_error,
    is_transient_error,
)
from hybrid_search.storage.run_directory import RunDirectory

MAX_CONSECUTIVE_RETRIES = 3
_BASE_RETRY_DELAY_SECONDS = 1


def get_retry_delay(failure_count: int) -> float:
    """Return the seconds to wait after `failure_count` consecutive failures: 0, 1, 3, 7, ..."""
    return _BASE_RETRY_DELAY_SECONDS * (2**failure_count - 1)


def is_run_error(error: BaseException) -> bool:
    """Return whether the run's settings or code caused `error`, and not storage or the machine."""
    is_storage_error = isinstance(error, StorageError | DirectoryLockedError)
    return not (is_storage_error or is_infrastructure_error(error))


def format_failure_report(error: BaseException) -> str:
    """Return the content of `failure.txt`.

    It is the message and, unless the error is a `HybridSearchError`, a blank line and the
    traceback. Secrets are redacted.
    """
    if isinstance(error, HybridSearchError):
        return f"{error}\n"
    traceback_text = "".join(traceback.format_exception(error))
    return f"{format_error(error)}\n\n{redact_secrets(traceback_text)}"


class RetryCounter:
    """Limits how often a run is resumed after infrastructure errors without a new checkpoint.

    Attributes:
        failure_count: The number of failures since the run last saved a checkpoint.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        """Create the counter for the run in `run_directory`."""
        self._checkpoint_path = run_directory.checkpoint_path
        self._checkpoint_mtime = 0
        self.failure_count = 0

    def record_failure(self) -> bool:
        """Count a failure, and return whether the run may be retried."""
        path = self._checkpoint_path
        checkpoint_mtime = retry_transient_errors(path.stat).st_mtime_ns if path_exists(path) else 0
        if checkpoint_mtime != self._checkpoint_mtime:
            self._checkpoint_mtime = checkpoint_mtime
            self.failure_count = 0
        self.failure_count += 1
        return self.failure_count <= MAX_CONSECUTIVE_RETRIES

    def prepare_retry(self, error: Exception) -> bool:
        """Return whether the run resumes after `error`, and if the error is transient, wait first.

        A run resumes after a lost worker or a transient error, until it has used up its retries.
        """
        is_transient = is_transient_error(error)
        is_retryable = is_transient or isinstance(error, InfrastructureError)
        if isinstance(error, ClusterError) or not (is_retryable and self.record_failure()):
            return False
        if is_transient:
            time.sleep(get_retry_delay(self.failure_count))
        return True
