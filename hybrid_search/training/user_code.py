"""Finds the user's code and data that a run's settings refer to, and computes their digests."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_search._utils.digests.data import compute_data_digest, find_data_path
from hybrid_search._utils.digests.modules import (
    UserModule,
    collect_user_modules,
    is_module_stale,
    looks_like_file_name,
)
from hybrid_search._utils.digests.objects import ObjectDigest, compute_object_digest, find_env_spec
from hybrid_search._utils.digests.syntax import get_referenced_module
from hybrid_search._utils.env_interpolation import find_interpolations, resolve_interpolations
from hybrid_search._utils.imports import add_cwd_to_sys_path
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.errors import ConfigError
from hybrid_search.settings.callbacks import INSTANCE_PREFIX, TARGET_KEY, split_target
from hybrid_search.settings.env import FACTORY_PREFIX
from hybrid_search.settings.run import is_teacher_reference
from hybrid_search.storage.code_version import (
    CodeVersion,
    is_inline_source,
    name_inline_source,
)
from hybrid_search.training.callbacks.instances import find_instance_definition
from hybrid_search.training.teacher import CALLABLE_PREFIX, find_inline_teacher

_CODE_GROUPS = ("env", "algo", "network", "init_from", "callbacks")
_OBJECT_PREFIXES = (FACTORY_PREFIX, CALLABLE_PREFIX, INSTANCE_PREFIX)
"""These start the name of an object that was passed to the Python API."""


class Reference(NamedTuple):
    """A string in the settings, which may name a module, an object or a data file.

    Attributes:
        key: The setting's dotted key, without list indices.
        text: The string as it is stored, with secrets unresolved.
        resolved_text: The string with its interpolations resolved.
    """

    key: str
    text: str
    resolved_text: str


def find_references(values: Mapping[str, Any]) -> set[Reference]:
    """Return the strings in the settings of a run that can name the user's code or data."""
    resolved_values = values
    if any(find_interpolations(values)):
        with suppress(ConfigError):
            resolved_values = resolve_interpolations(dict(values))
    return {
        reference
        for group in _CODE_GROUPS
        for reference in iter_references(group, values.get(group), resolved_values.get(group))
    }


def iter_references(key: str, value: Any, resolved_value: Any) -> Iterator[Reference]:
    """Yield the strings in the value of one setting, at any depth."""
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from iter_references(f"{key}.{name}", child, resolved_value[name])
    elif isinstance(value, list | tuple):
        for child, resolved_child in zip(value, resolved_value, strict=True):
            yield from iter_references(key, child, resolved_child)
    elif key == "init_from" and not is_teacher_reference(resolved_value):
        return  # A source run is not code, and is no longer needed after the first checkpoint.
    elif isinstance(value, str | os.PathLike) and key.partition(".")[0] in _CODE_GROUPS:
        yield Reference(key, str(value), str(resolved_value))


class UserCode:
    """The current state of the sources that some references lead to.

    Args:
        references: The strings in the settings of one or more runs.
        env_factory: The user's env factory, if any.

    Attributes:
        data_paths: By source name, each data file or directory.
    """

    def __init__(self, references: Iterable[Reference], env_factory: Callable | None) -> None:
        self.data_paths: dict[str, Path] = {}
        self._references = sorted(references)
        self._env_factory = env_factory
        self._modules: dict[str, UserModule] = {}
        self._digests: dict[str, str] = {}
        self._env_sources: set[str] = set()
        add_cwd_to_sys_path()
        for reference in self._references:
            digests = self._compute_digests(reference)
            self._digests |= digests
            if reference.key.startswith("env.") and not reference.key.startswith("env.train_"):
                self._env_sources.update(digests)

    @property
    def version(self) -> CodeVersion:
        """The digests that the sources had when this object was created."""
        digests = {source: frozenset([digest]) for source, digest in self._digests.items()}
        return CodeVersion(digests, frozenset(self._env_sources))

    @property
    def module_version(self) -> CodeVersion:
        """The part of `version` that covers the user's modules."""
        return self.version.filter_sources(self._modules.__contains__)

    def get_location(self, source: str) -> str:
        """Return a name for a source that is the same whether or not secrets are resolved."""
        return str(self.data_paths.get(source, source))

    def find_modified_state(self) -> frozenset[str]:
        """Return the locations of the data files and variables that have changed since creation."""
        sources = {*self.data_paths, *filter(is_inline_source, self._digests)}
        if not sources:
            return frozenset()
        current = UserCode(self._references, self._env_factory).version
        changed_sources = sources.intersection(self.version.find_changes(current))
        return frozenset(map(self.get_location, changed_sources))

    def find_stale_modules(self) -> list[str]:
        """Return the files that were edited after this process imported them."""
        return [name for name, module in self._modules.items() if is_module_stale(module)]

    def _compute_digests(self, reference: Reference) -> dict[str, str]:
        """Return the digest of each source that one reference leads to."""
        digests = {}
        module_names = set(_iter_named_modules(reference))
        data_paths = {}
        if "kwargs" in reference.key or looks_like_file_name(reference.resolved_text):
            data_paths[reference.text] = find_data_path(reference.key, reference.resolved_text)
        definition = self._find_definition(reference)
        for name, object_digest in _iter_object_digests(reference.text, definition):
            module_names |= object_digest.module_names
            data_paths |= {name: find_data_path("", name) for name in object_digest.input_names}
            if object_digest.code_digest:
                digests[name_inline_source(f"the code of {name}")] = object_digest.code_digest
            if object_digest.code_digest or name.startswith(_OBJECT_PREFIXES):
                digests[name_inline_source(f"the inputs of {name}")] = object_digest.value_digest
        for module in collect_user_modules(module_names):
            self._modules[module.file_name] = module
            digests[module.file_name] = module.digest
            for name in module.input_names:
                data_paths[name] = find_data_path("", name) or find_data_path(
                    "", str(module.path.parent / name)
                )
        for source, path in data_paths.items():
            if path and source not in digests:
                self.data_paths[source] = path
                digests[source] = compute_data_digest(path)
        return digests

    def _find_definition(self, reference: Reference) -> Any:
        """Return the object of a reference that names no module to import, or else None."""
        text = reference.text
        if reference.key.endswith(TARGET_KEY) and text.startswith(INSTANCE_PREFIX):
            return find_instance_definition(text)
        if reference.key == "init_from":
            return find_inline_teacher(text)
        module_name = get_referenced_module(text)
        if module_name not in (None, "__main__"):
            return None
        if reference.key == "env.id":
            return self._env_factory if text.startswith(FACTORY_PREFIX) else find_env_spec(text)
        if reference.key == "algo.name":
            return ALGORITHMS.get(text.rpartition(":")[2])
        if module_name or (reference.key == "network.target" and ":" in text):
            from hybrid_search.networks.module_spec import resolve_module_class

            with suppress(ConfigError):
                return resolve_module_class(text)
        return None


def _iter_object_digests(name: str, definition: Any) -> Iterator[tuple[str, ObjectDigest]]:
    """Yield the digest of a definition, if any, and of each registered env that it names."""
    pending_definitions = [] if definition is None else [(name, definition)]
    visited_names = {name}
    while pending_definitions:
        name, definition = pending_definitions.pop()
        object_digest = compute_object_digest(
            definition, include_weights=name.startswith(CALLABLE_PREFIX)
        )
        yield name, object_digest
        for text in object_digest.strings - visited_names:
            if env_spec := find_env_spec(text):
                visited_names.add(text)
                pending_definitions.append((text, env_spec))


def _iter_named_modules(reference: Reference) -> Iterator[str]:
    """Yield the module of `module:name`, or of a wrapper or callback written as `module.Class`."""
    if module_name := get_referenced_module(reference.resolved_text):
        yield module_name
    elif reference.key.removesuffix(".name").endswith("wrappers"):
        yield reference.resolved_text.rpartition(".")[0]
    elif reference.key.startswith("callbacks.") and reference.key.endswith(TARGET_KEY):
        yield split_target(reference.resolved_text)[0]


def read_user_code(values: Mapping[str, Any], env_factory: Callable | None = None) -> UserCode:
    """Return the current state of the sources that a run's nested settings refer to."""
    return UserCode(find_references(values), env_factory)
