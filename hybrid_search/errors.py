"""Exception types, and the helpers that report them at the command line.

The message of a `HybridSearchError` is self-contained, so entry points print it without a
traceback.
"""

import errno
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from hybrid_search._utils.secrets import redact_secrets

SIGNAL_HANDLER_NOTE = "Raised by a signal handler."
"""The exception note that marks an error as caused by a signal and not by the run itself."""

_TRANSIENT_ERRNOS = (
    # A network file system has failed over, or is overloaded or unreachable.
    errno.ESTALE,
    errno.EIO,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.ESHUTDOWN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ENOLCK,
    # A resource is exhausted until another process releases it.
    errno.EAGAIN,
    errno.EBUSY,
    errno.EINTR,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOBUFS,
    errno.ENOMEM,
)
_INFRASTRUCTURE_ERRNOS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
"""The machine's errors that an immediate retry does not resolve."""
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
"""How safetensors reports an errno. Its `OSError` has no `errno` attribute."""
_RESOURCE_ERROR_MESSAGE = re.compile(
    r"(CUDA|HIP|MPS backend|CUDA (driver )?error:) out of memory"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|std::bad_alloc"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|CUDA-capable device\S* (is/are|are) busy or unavailable"
    r"|can't start new thread"
)
"""The messages by which torch and CPython report an exhausted resource as a `RuntimeError`."""
_SIGINT_EXIT_STATUS = 130


class HybridSearchError(Exception):
    """Base class of the package's errors. Secrets are redacted from the message.

    Attributes:
        exit_status: The exit status of a command that fails with this error.
    """

    exit_status = 1

    def __init__(self, message: str) -> None:
        """Store `message` with every registered secret redacted."""
        super().__init__(redact_secrets(message))


class ConfigError(HybridSearchError):
    """A setting or an argument is invalid. It is raised before training starts."""

    exit_status = 2


class DirectoryLockedError(ConfigError):
    """Another live process holds the lock on a run or sweep directory."""


class StorageError(HybridSearchError):
    """A run or sweep directory cannot be read or written."""


class CorruptFileError(StorageError):
    """A stored file is truncated, malformed or modified."""


class DivergenceError(HybridSearchError):
    """An observation, reward, loss or parameter is NaN or infinite."""


class EnvError(HybridSearchError):
    """The user's env violated the env API."""


class WorkerError(HybridSearchError):
    """A worker process raised an exception. The message contains its traceback."""


class InfrastructureError(HybridSearchError):
    """A process died or a resource was exhausted. The same run may succeed when resumed."""


class ClusterError(InfrastructureError):
    """The cluster is unusable, and an immediate retry would fail too."""


class SignalExit(SystemExit):
    """An exit requested by a signal, as opposed to a `sys.exit` call in the user's code."""


def _iter_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and the chain of errors from which it was raised with `raise ... from`."""
    visited_ids = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in visited_ids:
        visited_ids.add(id(cause))
        yield cause
        cause = cause.__cause__


def _get_errno(error: BaseException) -> int | None:
    if not isinstance(error, OSError):
        return None
    match = _RUST_OS_ERROR.search(str(error))
    return int(match[1]) if match else error.errno


def _is_out_of_resources(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        # `torch.OutOfMemoryError` is identified by name, so that this module does not import torch.
        is_torch_error = type(error).__name__ == "OutOfMemoryError"
        return is_torch_error or bool(_RESOURCE_ERROR_MESSAGE.search(str(error)))
    return isinstance(error, MemoryError)


def is_transient_error(error: BaseException) -> bool:
    """Return whether the machine caused `error` or its cause, and a retry may succeed.

    Examples are a stale NFS handle, a lack of file descriptors, and a lack of CPU or GPU memory.
    """
    return any(
        _get_errno(cause) in _TRANSIENT_ERRNOS or _is_out_of_resources(cause)
        for cause in _iter_causes(error)
    )


def is_infrastructure_error(error: BaseException) -> bool:
    """Return whether `error` comes from the machine or a signal, and not from the run itself."""
    return is_transient_error(error) or any(
        isinstance(cause, InfrastructureError)
        or _get_errno(cause) in _INFRASTRUCTURE_ERRNOS
        or SIGNAL_HANDLER_NOTE in getattr(cause, "__notes__", ())
        for cause in _iter_causes(error)
    )


def format_error(error: BaseException) -> str:
    """Return the redacted message of `error`, prefixed by its type if that is not the package's."""
    if isinstance(error, HybridSearchError):
        return str(error)
    return redact_secrets(f"{type(error).__name__}: {error}")


def convert_transient_error(error: HybridSearchError) -> HybridSearchError:
    """Return `error`, or an `InfrastructureError` with its message if its cause is transient.

    An error loses its cause when it is pickled, so only its type can tell another process that a
    retry may succeed.
    """
    if is_transient_error(error) and not isinstance(error, InfrastructureError):
        return InfrastructureError(str(error))
    return error


@contextmanager
def convert_exit_to_error() -> Iterator[None]:
    """Turn a `sys.exit` call in the user's code into an error.

    Otherwise an env that calls `sys.exit(0)` would look like a run that finished successfully.

    Raises:
        EnvError: If the block raises a `SystemExit` that is not a `SignalExit`.
    """
    try:
        yield
    except SignalExit:
        raise
    except SystemExit as error:
        raise EnvError(
            f"the env or another of your modules called exit({error.code!r})."
        ) from error


def exit_with_error(error: Exception) -> NoReturn:
    """Print `error` to stderr and exit. Only an unexpected error is shown with its traceback."""
    if isinstance(error, HybridSearchError):
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)

    formatted_traceback = "".join(traceback.format_exception(error))
    print(redact_secrets(formatted_traceback), end="", file=sys.stderr)
    sys.exit(1)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with the matching status if the block raises an exception or is interrupted."""
    try:
        yield
    except Exception as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_STATUS)
