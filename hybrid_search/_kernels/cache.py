"""The on-disk cache of compiled kernels.

Numba invalidates a cached function only when the function's own file changes, but kernels call
each other across files. The cache directory is therefore named by a hash of every source file in
this package, so an edit can never leave a stale kernel in use.
"""

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.caching import FunctionCache

logger = logging.getLogger(__name__)

_CACHE_VARIABLE = "HYBRID_SEARCH_CACHE"
_CPU_HASH_LENGTH = 12
_SOURCE_HASH_LENGTH = 16


@functools.cache
def get_cache_directory() -> Path:
    """Return the cache directory for this CPU model, and create it if necessary.

    Each CPU model has its own directory, because machine code is specific to the model and the
    nodes of a cluster may share a home directory.

    Returns:
        A directory under `$HYBRID_SEARCH_CACHE`, or by default under the user's cache directory.
        If that is not writable, a temporary directory, which child processes also use and which is
        deleted at exit.
    """
    # `Path.expanduser` raises if there is no home directory.
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    root = Path(os.environ.get(_CACHE_VARIABLE) or Path(cache_home, "hybrid-search")).absolute()
    cpu_description = binding.get_host_cpu_name() + binding.get_host_cpu_features().flatten()
    directory = root / hashlib.sha256(cpu_description.encode()).hexdigest()[:_CPU_HASH_LENGTH]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        logger.warning(
            f"The kernel cache {root} cannot be written ({error.strerror}), so every command "
            f"compiles the kernels again. Set {_CACHE_VARIABLE} to a writable directory."
        )
        temporary_root = tempfile.mkdtemp("-hybrid-search")
        os.environ[_CACHE_VARIABLE] = temporary_root
        atexit.register(shutil.rmtree, temporary_root, ignore_errors=True)
        return Path(temporary_root, directory.name)
    return directory


def compute_source_hash(package_directory: Path) -> str:
    """Hash the relative path and the content of every Python file in a directory tree.

    Args:
        package_directory: The root of the tree.

    Returns:
        A hexadecimal digest that does not depend on where the tree is installed.
    """
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(path.relative_to(package_directory).as_posix().encode())
        digest.update(path.read_bytes())
    return digest.hexdigest()[:_SOURCE_HASH_LENGTH]


KERNEL_CACHE_DIRECTORY = (
    get_cache_directory() / "numba" / compute_source_hash(Path(__file__).parent)
)
"""The directory that holds the machine code for this CPU model and this version of the kernels."""


class FaultTolerantCache(FunctionCache):
    """A function cache in which a corrupt or unwritable file only causes a recompilation.

    Attributes:
        is_standalone: Whether the function calls nothing in Numba's runtime library. Loading it
            then skips the initialization of that library, which takes half a second.
    """

    is_standalone = False

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached compilation for the signature `sig`, or None if it is unreadable."""
        try:
            if self.is_standalone:
                return self._load_overload(sig, target_context)
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        """Store the compilation `data` for the signature `sig`, and ignore any failure."""
        # Code that refers to an object by address, such as a large constant array, is valid only
        # in this process.
        if data.library.has_dynamic_globals:
            return
        with suppress(Exception):
            super().save_overload(sig, data)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Override Numba's key, which includes a pickle of the closure that differs by process."""
        return sig, codegen.magic_tuple()


def enable_cache(dispatcher: Any, *, is_standalone: bool = False) -> Any:
    """Make a Numba function store its machine code in `KERNEL_CACHE_DIRECTORY`.

    Args:
        dispatcher: The result of `numba.njit`. Its qualified name must be unique. Call it with one
            signature only: two processes that cache different signatures of a function at the same
            time can confuse their files.
        is_standalone: Whether the function calls nothing in Numba's runtime library.

    Returns:
        `dispatcher`.
    """
    config: Any = numba.config
    original_directory = config.CACHE_DIR
    config.CACHE_DIR = str(KERNEL_CACHE_DIRECTORY)
    try:
        dispatcher._cache = FaultTolerantCache(dispatcher.py_func)
        dispatcher._cache.is_standalone = is_standalone
    finally:
        config.CACHE_DIR = original_directory
    return dispatcher


def is_cached(dispatcher: Any) -> bool:
    """Return whether the cache holds a compilation of the Numba function `dispatcher`."""
    with suppress(Exception):
        return bool(dispatcher._cache._cache_file._load_index())
    return False
