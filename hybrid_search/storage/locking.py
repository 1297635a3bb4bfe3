"""Directory locks, which keep two processes from using one run or sweep directory."""

import errno
import fcntl
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from hybrid_search.errors import DirectoryLockedError, StorageError, is_transient_error
from hybrid_search.storage.files import translate_write_errors

logger = logging.getLogger(__name__)

_LOCK_FILE = ".lock"
_SOFT_LOCK_FILE = ".lock.holder"
_RETRY_DELAY_SECONDS = 0.05
_SOFT_LOCK_TIMEOUT_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 1


def _acquire_flock(lock_file: IO[str]) -> None:
    """Lock the file exclusively. Retry once, because `is_locked` holds the lock for an instant."""
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(_RETRY_DELAY_SECONDS)
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary and lock it. The lock ends with the process at the latest.

    Raises:
        DirectoryLockedError: If another process holds the lock.
        StorageError: If the file system fails.
    """
    message = f"another process is using {directory}. Wait for it, or choose another directory."
    with ExitStack() as stack:
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((directory / _LOCK_FILE).open("a"))
        try:
            _acquire_flock(lock_file)
        except BlockingIOError:
            raise DirectoryLockedError(message) from None
        except OSError as error:  # Some network file systems do not support flock.
            # After any other transient error, another process may hold the flock.
            if is_transient_error(error) and error.errno != errno.ENOLCK:
                raise StorageError(f"cannot lock {directory}: {error.strerror}.") from error

            import filelock

            # A soft lock records its owner, so one left by a dead local process is broken.
            soft_lock_path = directory / _SOFT_LOCK_FILE
            soft_lock = filelock.SoftFileLock(soft_lock_path, timeout=_SOFT_LOCK_TIMEOUT_SECONDS)
            try:
                stack.enter_context(soft_lock)
            except filelock.Timeout:
                raise DirectoryLockedError(
                    f"{message} This file system has no flock, so the lock of a process that died "
                    f"on another machine remains: if none is running, delete {soft_lock_path}."
                ) from None
        yield


def is_locked(directory: Path) -> bool:
    """Return whether a running process holds the lock of `directory`."""
    try:
        with (directory / _LOCK_FILE).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return (directory / _SOFT_LOCK_FILE).exists()
    return False


def log_lock_wait(error: DirectoryLockedError) -> None:
    """Tell the user that this process waits for the lock that caused `error`."""
    logger.warning(f"Waiting for a lock, because {error}")


def retry_until_unlocked[T](function: Callable[[], T]) -> T:
    """Call `function` until it raises no `DirectoryLockedError`, and return its result.

    Under a launcher, a job can still be running in a directory after its sweep was killed.
    """
    has_logged = False
    while True:
        try:
            return function()
        except DirectoryLockedError as error:
            if not has_logged:
                log_lock_wait(error)
            has_logged = True
        time.sleep(_POLL_INTERVAL_SECONDS)


def wait_until_unlocked(directory: Path) -> None:
    """Block until no other process holds the lock of `directory`."""
    with ExitStack() as stack:
        retry_until_unlocked(lambda: stack.enter_context(lock_directory(directory)))
