"""Detects that two instances of an env that ignores its seed share one simulator.

Such an env reproduces no trace, so a comparison of traces cannot show the interference. Two other
checks can. One finds Python state that belongs to the first instance and that the second one
changes. The other, for a simulator in native code, tests whether the first instance's observations
jump when the second one is reset.
"""

import inspect
import itertools
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from hybrid_search._utils.code_objects import iter_code_objects
from hybrid_search.envs.factory import iter_wrapper_chain
from hybrid_search.envs.instance import AnyEnvInstance, EnvInstance
from hybrid_search.envs.trace import (
    CONCURRENT_FIRST_SEED,
    EnvSpaces,
    ScriptedPolicy,
    suppress_env_errors,
)

# These hold no simulator, but caches and random generators that any instance may change.
_IGNORED_PACKAGES = sys.stdlib_module_names | {
    "gymnasium",
    "hybrid_search",
    "jax",
    "numba",
    "numpy",
    "torch",
}
_MAX_OBJECT_COUNT = 50_000
_MAX_CONTAINER_ITEMS = 1000
_MAX_ARRAY_BYTES = 2**24
_SNAPSHOT_STEPS = 3

_TRIAL_COUNT = 96
_DISTURBED_TRIAL_COUNT = 32
_TRIAL_TIMEOUT_SECONDS = 5
_MAX_TESTED_FEATURES = 1024
_MIN_Z_SCORE = 4.5
"""A feature of independent instances exceeds this with a probability below 1e-5."""

type _Path = tuple[Any, ...]


def _is_ignored_module(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _IGNORED_PACKAGES


def _iter_function_references(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    """Yield a function's closure, and the globals and module attributes that its code names."""
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            yield index, cell.cell_contents
        except ValueError:  # The variable is unassigned.
            continue
    names = dict.fromkeys(
        name for code in iter_code_objects(function.__code__) for name in code.co_names
    )
    namespaces = {function.__module__: function.__globals__}
    pending_names = deque(namespaces)
    while pending_names:
        module_name = pending_names.popleft()
        namespace = namespaces[module_name]
        for name in names.keys() & namespace.keys():
            value = namespace[name]
            if not isinstance(value, ModuleType):
                yield (module_name, name), value
            elif not (value.__name__ in namespaces or _is_ignored_module(value.__name__)):
                namespaces[value.__name__] = vars(value)
                pending_names.append(value.__name__)


def _iter_references(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the objects that `value` refers to, each with a key that identifies the reference."""
    if isinstance(value, dict):
        yield from itertools.islice(value.items(), _MAX_CONTAINER_ITEMS)
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_MAX_CONTAINER_ITEMS])
    elif isinstance(value, MethodType):
        yield from enumerate((value.__self__, value.__func__))
    elif isinstance(value, staticmethod | classmethod):
        yield 0, value.__func__
    elif isinstance(value, property):
        yield 0, value.fget
    elif isinstance(value, partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType):
        if not _is_ignored_module(value.__module__):
            yield from _iter_function_references(value)
    elif isinstance(value, type):
        if not _is_ignored_module(value.__module__):
            yield from vars(value).items()
            yield "__bases__", value.__bases__
    elif isinstance(value, SimpleNamespace) or not _is_ignored_module(type(value).__module__):
        yield from getattr(value, "__dict__", {}).items()
        for name in getattr(type(value), "__slots__", ()):
            yield name, getattr(value, name, None)
        yield "__class__", type(value)


def _digest_value(value: Any) -> Any:
    """Return a comparable form of a scalar or an array, and None for any other object."""
    if isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES:
        return zlib.crc32(value.tobytes())
    if isinstance(value, int | float | str | bytes | np.generic):
        return repr(value)
    return None


def _take_snapshot(env: gym.Env, other_env: gym.Env) -> dict[_Path, Any]:
    """Return the scalars and arrays that `env` can reach, except through `other_env`."""
    visited: dict[int, Any] = {id(layer): layer for layer in iter_wrapper_chain(other_env)}
    pending: deque[tuple[_Path, Any]] = deque()
    for index, layer in enumerate(iter_wrapper_chain(env)):
        pending.append(((index, "attributes"), vars(layer)))
        pending.append(((index, "class"), type(layer)))
    snapshot = {}
    for _ in range(_MAX_OBJECT_COUNT):
        if not pending:
            break
        path, value = pending.popleft()
        digest = _digest_value(value)
        if digest is not None:
            snapshot[path] = digest
        elif id(value) not in visited and not inspect.ismodule(value):
            visited[id(value)] = value
            pending.extend(((*path, key), child) for key, child in _iter_references(value))
    return snapshot


def _has_shared_state(env: gym.Env, other_env: gym.Env, other_steps: Iterator[Any]) -> bool:
    """Return whether using `other_env` overwrites a value that `env` or its code can reach.

    Entries that are only added, as to a cache or a log, do not count.

    Args:
        env: An instance that has been reset.
        other_env: A second instance.
        other_steps: Resets `other_env` at its first item, and then steps it.
    """
    initial_snapshot = _take_snapshot(env, other_env)
    for _ in itertools.islice(other_steps, _SNAPSHOT_STEPS):
        snapshot = _take_snapshot(env, other_env)
        if any(snapshot.get(path, digest) != digest for path, digest in initial_snapshot.items()):
            return True
    return False


def _is_disturbed_by(disturb: Callable[[], object], observations: Iterator[np.ndarray]) -> bool:
    """Return whether an instance's observations change differently after a call of `disturb`.

    The calls precede a random subset of the steps. A Mann-Whitney test then compares the changes
    of each feature at those steps with the changes at the others.

    Args:
        disturb: Resets and steps a second instance.
        observations: Steps the first instance, and yields its flat observations.
    """
    is_disturbed = np.random.default_rng(0).permutation(_TRIAL_COUNT) < _DISTURBED_TRIAL_COUNT
    deadline = time.monotonic() + _TRIAL_TIMEOUT_SECONDS
    first_observation = next(observations)
    feature_stride = 1 + len(first_observation) // _MAX_TESTED_FEATURES
    rows = [first_observation[::feature_stride].astype(float)]
    for should_disturb in is_disturbed:
        if should_disturb:
            disturb()
        rows.append(next(observations)[::feature_stride].astype(float))
        if time.monotonic() > deadline:
            break

    with np.errstate(all="ignore"):
        changes = np.diff(rows, axis=0)
        is_disturbed = is_disturbed[: len(changes)]
        deviations = np.abs(changes - np.median(changes, axis=0))
        signs = np.sign(deviations[is_disturbed, None] - deviations[None, ~is_disturbed])
        pair_count = signs.shape[0] * signs.shape[1]
        z_scores = signs.sum((0, 1)) / np.sqrt(pair_count * (len(changes) + 1) / 3)
    return bool((np.abs(z_scores) > _MIN_Z_SCORE).any())


def do_instances_interfere(
    create_instance: Callable[[], AnyEnvInstance], spaces: EnvSpaces
) -> bool:
    """Return whether two instances share a simulator, without using a trace."""
    policy = ScriptedPolicy(spaces)
    other_seeds = itertools.count(CONCURRENT_FIRST_SEED)
    with (
        closing(create_instance()) as instance,
        closing(create_instance()) as other_instance,
        suppress_env_errors(),
    ):

        def disturb() -> None:
            other_steps = policy.iter_steps(other_instance, next(other_seeds))
            next(other_steps)  # The reset.
            next(other_steps)

        # Both instances run first, so that lazy initialization does not count as a change.
        disturb()
        observations = (step.observation for step in policy.iter_steps(instance))
        next(observations)
        if isinstance(instance, EnvInstance) and isinstance(other_instance, EnvInstance):
            other_steps = policy.iter_steps(other_instance, next(other_seeds))
            if _has_shared_state(instance.env, other_instance.env, other_steps):
                return True
        return _is_disturbed_by(disturb, observations)
    return False
