"""Digests of the user's modules and of everything that they import, without importing them."""

import ast
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable
from importlib.machinery import all_suffixes
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from hybrid_search._utils.digests import syntax
from hybrid_search._utils.imports import is_installed
from hybrid_search._utils.retry import retry_transient_errors

_MAX_PATH_LENGTH = 255
_PACKAGE_STEM = "__init__"
_OUTPUT_PATH = re.compile(
    r"(?<![a-z])(results?|outputs?|metrics|summary|report|logs)(?![a-z])", re.IGNORECASE
)


class UserModule(NamedTuple):
    """One source file of the user's.

    Attributes:
        name: The dotted module name.
        file_name: The path below the import root, which is the same wherever the project is.
        path: The absolute path.
        digest: The digest of its code.
        input_names: Its string literals that may name a file which it reads.
    """

    name: str
    file_name: str
    path: Path
    digest: str
    input_names: frozenset[str]


class _ParsedSource(NamedTuple):
    digest: str
    imported_modules: frozenset[str] = frozenset()
    input_names: frozenset[str] = frozenset()


class _LoadedModule(NamedTuple):
    """The digest that a module's file had when this process first saw the module loaded."""

    load_token: list[object]
    digest: str


_loaded_modules: dict[str, _LoadedModule] = {}


def collect_user_modules(module_names: Iterable[str]) -> list[UserModule]:
    """Return the user's modules among `module_names`, their packages and their transitive imports.

    A name that is not a module, or that belongs to an installed library, is skipped.
    """
    modules = []
    visited_names = set()
    pending_names = list(module_names)
    while pending_names:
        name = pending_names.pop()
        if not name or name in visited_names:
            continue
        visited_names.add(name)
        parent_name = name.rpartition(".")[0]
        pending_names.append(parent_name)
        path = find_module_file(name)
        if path is None:
            continue
        is_package = path.name.startswith(f"{_PACKAGE_STEM}.")
        content = retry_transient_errors(path.read_bytes)
        parsed = _parse_module(content, package=name if is_package else parent_name)
        pending_names.extend(parsed.imported_modules)
        stem = name.replace(".", "/") + (f"/{_PACKAGE_STEM}" if is_package else "")
        modules.append(
            UserModule(name, stem + path.suffix, path, parsed.digest, parsed.input_names)
        )
    return sorted(modules)


def find_module_file(name: str) -> Path | None:
    """Return the file of one of the user's modules, or None for any other name."""
    top_level_name, *child_names = name.split(".")
    if top_level_name in ("", "__main__", "hybrid_search"):
        return None
    try:
        spec = importlib.util.find_spec(top_level_name)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    path = Path(spec.origin) if spec.has_location and spec.origin else None
    locations = map(Path, spec.submodule_search_locations or ())
    directories = [directory for directory in locations if not is_installed(directory)]
    # `find_spec` would import the parent packages of a dotted name.
    for child_name in child_names:
        directories = [directory / child_name for directory in directories]
        path = _find_child_file(directories)
    return path.absolute() if path and path.is_file() and not is_installed(path) else None


def _find_child_file(stems: list[Path]) -> Path | None:
    """Return the first package or module file whose path without a suffix is one of `stems`."""
    for stem in stems:
        for base in (stem / _PACKAGE_STEM, stem):
            for suffix in all_suffixes():
                path = Path(f"{base}{suffix}")
                if path.is_file():
                    return path
    return None


@functools.lru_cache(maxsize=1024)
def _parse_module(content: bytes, package: str) -> _ParsedSource:
    try:
        tree = syntax.remove_inert_code(syntax.parse_source(content))
    except SyntaxError, ValueError:  # It is an extension module, or an unfinished edit.
        return _ParsedSource(syntax.compute_digest(content))
    return _ParsedSource(
        digest=syntax.compute_digest(syntax.serialize_tree(tree)),
        imported_modules=frozenset(syntax.iter_imported_modules(tree, package)),
        input_names=find_input_file_names(tree),
    )


def find_input_file_names(tree: ast.AST) -> frozenset[str]:
    """Return the literals that look like the names of input files.

    In code that may also write files, a literal counts only where it is visibly an input.
    """
    nodes = syntax.iter_input_nodes(tree) if syntax.may_write_files(tree) else [tree]
    strings = (text for node in nodes for text in syntax.iter_strings(node))
    return frozenset(
        text for text in strings if looks_like_file_name(text) and not _OUTPUT_PATH.search(text)
    )


def looks_like_file_name(text: str) -> bool:
    """Return whether `text` is short and ends in the suffix of a data file."""
    return len(text) <= _MAX_PATH_LENGTH and Path(text).suffix not in ("", ".py", ".log")


def is_module_stale(module: UserModule) -> bool:
    """Return whether this process runs an earlier version of the module than its file has.

    Only an edit after the first call for a loaded module can be detected.
    """
    loaded_module = sys.modules.get(module.name)
    if loaded_module is None:
        return False
    load_token = _get_load_token(loaded_module)
    record = _loaded_modules.get(module.name)
    if record is None or list(map(id, record.load_token)) != list(map(id, load_token)):
        record = _loaded_modules[module.name] = _LoadedModule(load_token, module.digest)
    return record.digest != module.digest


def _get_load_token(module: ModuleType) -> list[object]:
    """Return objects that a reload replaces. IPython's autoreload may replace only the code."""
    members = list(vars(module).values())
    for member in list(members):
        if isinstance(member, type) and member.__module__ == module.__name__:
            members.extend(vars(member).values())
    return [module.__spec__, *(member.__code__ for member in members if inspect.isfunction(member))]
