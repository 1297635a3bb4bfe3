"""Env updates: the attribute assignments and method calls that callbacks apply to an env.

An executor keeps its updates in an append-only log. Every instance applies each entry exactly once
and in order, however late it is built, so the number of applied entries describes an instance
completely. The entries are text, so that no two instances share a mutable argument.
"""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from hybrid_search._utils.value_codec import decode_value, encode_value
from hybrid_search.compiled_env import CompiledEnv
from hybrid_search.envs.seeded_pool import SeededEnvPool
from hybrid_search.errors import ConfigError

_MISSING = object()


class EnvUpdate(NamedTuple):
    """One assignment or method call.

    Attributes:
        name: The name of the attribute or the method.
        is_call: Whether it is a method call.
        args: The positional arguments of a call, or the assigned value alone.
        kwargs: The keyword arguments of a call.
    """

    name: str
    is_call: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def encode(self) -> str:
        """Return the log entry. Raises `TypeError` if an argument cannot be stored."""
        return encode_value(list(self))


def apply_env_updates(env: Any, entries: Iterable[str]) -> None:
    """Apply log entries to an env, or to a vector env and all of its sub-envs.

    Each entry applies to the outermost wrapper that defines its name, or else to the base env.

    Raises:
        ConfigError: If the env has no such attribute or method, or would ignore the update.
    """
    for entry in entries:
        _apply_entry(env, entry)


def _apply_entry(env: Any, entry: str) -> None:
    update = EnvUpdate(*decode_value(entry))
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    base_env = layers[-1]
    # A wrapper whose `__getattr__` forwards reads would only shadow an assigned attribute.
    owners = (
        layer
        for layer in layers
        if inspect.getattr_static(layer, update.name, _MISSING) is not _MISSING
    )
    owner = next(owners, None)
    is_wrapper_owner = owner is not None and owner is not base_env
    if is_wrapper_owner:
        _apply_to_layer(owner, update)
    elif isinstance(base_env, SyncVectorEnv):
        for sub_env in base_env.envs:
            _apply_entry(sub_env, entry)
    elif isinstance(base_env, AsyncVectorEnv):
        _apply_to_subprocesses(base_env, update)
    elif isinstance(base_env, SeededEnvPool) or _has_compiled_dynamics(base_env):
        env_kind = "a CompiledEnv" if isinstance(base_env, CompiledEnv) else "env.backend=envpool"
        raise ConfigError(
            f"a callback cannot apply {update.name!r} to the env, because {env_kind} runs machine "
            "code that ignores Python attributes. Put the attribute into a wrapper."
        )
    elif owner is None:
        _raise_unknown_name(update, [name for layer in layers for name in dir(layer)])
    else:
        _apply_to_layer(owner, update)


def _has_compiled_dynamics(env: Any) -> bool:
    env_class = type(env)
    return env_class.reset is CompiledEnv.reset and env_class.step is CompiledEnv.step


def _apply_to_layer(layer: Any, update: EnvUpdate) -> None:
    if not update.is_call:
        setattr(layer, update.name, *update.args)
        return
    method = getattr(layer, update.name)
    if not callable(method):
        raise ConfigError(f"a callback calls {update.name!r}, which is not a method. Use set_attr.")
    method(*update.args, **update.kwargs)


def _apply_to_subprocesses(env: AsyncVectorEnv, update: EnvUpdate) -> None:
    if not all(env.call("has_wrapper_attr", update.name)):
        _raise_unknown_name(update, known_names=[])
    if update.is_call:
        env.call(update.name, *update.args, **update.kwargs)
    else:
        env.set_attr(update.name, update.args * env.num_envs)


def _raise_unknown_name(update: EnvUpdate, known_names: list[str]) -> NoReturn:
    action = "calls the method" if update.is_call else "sets the attribute"
    close_names = difflib.get_close_matches(update.name, known_names, n=1)
    remedy = (
        f"Did you mean {close_names[0]!r}?"
        if close_names
        else "It must exist before the first `reset`, so define it in the constructor."
    )
    raise ConfigError(
        f"a callback {action} {update.name!r}, which neither the env nor a wrapper has. {remedy}"
    )
