"""The object through which callbacks change every instance of an env."""

from typing import TYPE_CHECKING, Any

from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.updates import EnvUpdate
from hybrid_search.errors import ConfigError

if TYPE_CHECKING:
    from hybrid_search.envs.instance import AnyEnvInstance
    from hybrid_search.rollouts.executors.base import RolloutExecutor

MAX_LOG_BYTES = 50_000_000
"""The limit on the total size of an env's updates, which checkpoints and cluster tasks carry."""

_RESERVED_NAMES = (
    "reset",
    "step",
    "close",
    "observation_space",
    "action_space",
    "_max_episode_steps",
)
"""The network, the step counts and the replay of episodes depend on these."""
_REMEDY_BY_BACKEND = {
    "compiled": "Add env.backend=gymnasium, or for a CompiledEnv put the attribute into a wrapper.",
    "envpool": "Use env.backend=gymnasium.",
}


class EnvInstances:
    """All instances of a run's training env or evaluation env, in all processes.

    An update takes effect before the next env step, also in an episode that is in progress. An
    instance that is built later first receives all earlier updates, in order, and so does each
    instance of a resumed run. Arguments may be None, numbers, strings, NumPy arrays and tensors, in
    lists, tuples and dicts. Each instance receives its own copy of them.

    Args:
        executor: The executor of the env.

    Attributes:
        is_ignoring_updates: Whether updates are dropped, because a checkpoint has restored them.
        is_locked: Whether updates are refused, because the current hook cannot be reproduced.
    """

    def __init__(self, executor: RolloutExecutor) -> None:
        self._executor = executor
        self._validation_instance: AnyEnvInstance | None = None
        self._log_byte_count = 0
        self.is_ignoring_updates = False
        self.is_locked = False

    def set_attr(self, name: str, value: Any) -> None:
        """Assign `value` to an existing attribute of the outermost wrapper or env that has it.

        Raises:
            ConfigError: If there is no such attribute, `value` cannot be stored, or the env's back
                end ignores attributes.
        """
        self._append_update(EnvUpdate(name, is_call=False, args=(value,), kwargs={}))

    def call_method(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Call a method once on each instance, and discard its results.

        Raises:
            ConfigError: As for `set_attr`. An exception from the method itself propagates.
        """
        self._append_update(EnvUpdate(name, is_call=True, args=args, kwargs=kwargs))

    def get_log(self) -> list[str]:
        """Return the entries of all updates so far."""
        return self._executor.env_updates

    def restore_log(self, entries: list[str]) -> None:
        """Replace the updates by the result of `get_log`."""
        self._executor.replace_env_updates(0, entries)
        self._log_byte_count = sum(map(len, entries))

    def close(self) -> None:
        """Close the instance on which updates are validated."""
        instance, self._validation_instance = self._validation_instance, None
        if instance:
            instance.close()

    def _append_update(self, update: EnvUpdate) -> None:
        if self.is_ignoring_updates:
            return
        entry = self._encode_update(update)
        log = self.get_log()
        # The other instances apply the entry later and in other processes. This one raises any
        # error inside the callback that caused it.
        if self._validation_instance is None:
            self._validation_instance = self._executor.descriptor.create_instance(StepCounter())
            self._validation_instance.apply_updates(log)
        self._validation_instance.apply_updates([entry])
        self._executor.replace_env_updates(len(log), [entry])
        self._log_byte_count += len(entry)

    def _encode_update(self, update: EnvUpdate) -> str:
        """Return the log entry of `update`, or raise `ConfigError` if it is not allowed."""
        prefix = f"a callback cannot apply {update.name!r} to the env"
        backend = self._executor.descriptor.backend
        if backend in _REMEDY_BY_BACKEND:
            raise ConfigError(
                f"{prefix}, because the {backend} back end runs machine code that ignores Python "
                f"attributes. {_REMEDY_BY_BACKEND[backend]}"
            )
        if self.is_locked:
            raise ConfigError(
                f"{prefix} in on_checkpoint or on_train_end, because results would depend on when "
                "the run saves or pauses. Use on_iteration_end."
            )
        if not isinstance(update.name, str) or update.name in _RESERVED_NAMES:
            raise ConfigError(
                f"{prefix}. The name must be a string other than {', '.join(_RESERVED_NAMES)}."
            )
        try:
            entry = update.encode()
        except TypeError as error:
            raise ConfigError(f"{prefix}: {error}.") from None
        if self._log_byte_count + len(entry) > MAX_LOG_BYTES:
            raise ConfigError(
                f"{prefix}, because the run's updates would exceed {MAX_LOG_BYTES:,} bytes. Pass "
                "an index or a file name instead of large data."
            )
        return entry
