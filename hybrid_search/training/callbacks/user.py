"""Runs the user's callbacks: validates what they log, and saves and restores their state."""

import json
import math
import numbers
import reprlib
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid_search._utils.state import StateDict
from hybrid_search._utils.value_codec import decode_value, encode_value
from hybrid_search.envs.arrays import to_numpy
from hybrid_search.envs.info import average_episode_infos, to_scalar
from hybrid_search.errors import ConfigError
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.training.callbacks.base import CallbackList, TrainingState
from hybrid_search.training.callbacks.env_instances import EnvInstances
from hybrid_search.training.callbacks.instances import CallbackInstances

if TYPE_CHECKING:
    from hybrid_search.rollouts.types import EpisodeResults
    from hybrid_search.training.components import RunComponents

_INITIAL_STATE_ATTRIBUTE = "_initial_state"
_EVALUATION_METRICS = ("eval_return", "untrained_return")
"""Their presence in a row means that the trainer evaluated the policy."""


class UserCallbacks(CallbackList):
    """The user's callbacks as one callback, whose state includes their env updates.

    Attributes:
        train_envs: The instances of the training env.
        eval_envs: The instances that run the periodic evaluations.
    """

    def __init__(self, callbacks: CallbackInstances, components: RunComponents) -> None:
        """Connect `callbacks` to the envs and the evaluator of a run."""
        super().__init__(list(callbacks.values()))
        self._callbacks = callbacks
        self._restored_states: dict[str, str] | None = None
        self._logged_names: set[str] = set()
        self.train_envs = EnvInstances(components.context.executor)
        self.eval_envs = EnvInstances(components.evaluator.executor)
        if callbacks:
            components.evaluator.is_feasible = self._is_feasible

    def restore_initial_states(self) -> None:
        """Undo what an earlier run, or a failed attempt at this one, did to a Python object."""
        for name, callback in self._callbacks.items():
            attributes = vars(callback)
            if _INITIAL_STATE_ATTRIBUTE not in attributes:
                attributes[_INITIAL_STATE_ATTRIBUTE] = None
                with suppress(AttributeError):  # `on_train_start` may create the state.
                    attributes[_INITIAL_STATE_ATTRIBUTE] = self._encode_state(name)
            elif initial_state := attributes[_INITIAL_STATE_ATTRIBUTE]:
                callback.load_state_dict(decode_value(initial_state))

    def on_train_start(self, state: TrainingState) -> None:
        """Call the hooks. On a resume, they change neither the envs nor the restored state.

        An uninterrupted run would not have called them again.
        """
        is_resumed = self._restored_states is not None
        self.train_envs.is_ignoring_updates = self.eval_envs.is_ignoring_updates = is_resumed
        super().on_train_start(state)
        self.train_envs.is_ignoring_updates = self.eval_envs.is_ignoring_updates = False
        if state.persistent_stop_reason and not is_resumed:
            raise ConfigError(
                "a callback calls request_stop in on_train_start, before the run has any metrics. "
                "Call it in on_iteration_end."
            )
        for name, text in (self._restored_states or {}).items():
            self._callbacks[name].load_state_dict(decode_value(text))
        self.state_dict()  # An invalid state fails now, and not at the first checkpoint.

    def on_evaluation(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Call the hooks, and validate the metrics that they add."""
        self._call_with_metrics(super().on_evaluation, state, metrics)

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Call the hooks, and validate the metrics that they add."""
        self._call_with_metrics(super().on_iteration_end, state, metrics)
        self._logged_names.clear()

    def on_checkpoint(self, state: TrainingState) -> None:
        """Call the hooks, which cannot update envs."""
        self._call_with_locked_envs(super().on_checkpoint, state)

    def on_train_end(self, state: TrainingState) -> None:
        """Call the hooks, which cannot update envs."""
        self._call_with_locked_envs(super().on_train_end, state)
        self.close()

    def state_dict(self) -> StateDict:
        """Return the callbacks' states and the env updates, as UTF-8 arrays of their JSON."""
        return {
            "states": _to_byte_array({name: self._encode_state(name) for name in self._callbacks}),
            "train_updates": _to_byte_array(self.train_envs.get_log()),
            "eval_updates": _to_byte_array(self.eval_envs.get_log()),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`. Call this before episodes are replayed.

        Raises:
            ConfigError: If the callbacks are in another order.
        """
        self._restored_states = stored_states = _from_byte_array(state["states"])
        if list(stored_states) != list(self._callbacks):
            raise ConfigError(
                f"the run has the callbacks {list(stored_states)}, not {list(self._callbacks)}. "
                "Give them in the same order."
            )
        for name, text in stored_states.items():
            # If `on_train_start` creates the state, it loads it too.
            with suppress(AttributeError):
                self._callbacks[name].load_state_dict(decode_value(text))
        self.train_envs.restore_log(_from_byte_array(state["train_updates"]))
        self.eval_envs.restore_log(_from_byte_array(state["eval_updates"]))

    def close(self) -> None:
        """Close the env instances on which updates were validated."""
        with closing(self.eval_envs):
            self.train_envs.close()

    def _encode_state(self, name: str) -> str:
        callback_state = self._callbacks[name].state_dict()
        try:
            return encode_value(callback_state)
        except TypeError as error:
            raise ConfigError(f"in state_dict of the callback {name}, {error}.") from None

    def _is_feasible(self, episodes: EpisodeResults) -> bool:
        info = average_episode_infos(episodes.episode_infos)
        return all(callback.is_policy_feasible(info) for callback in self._callbacks.values())

    def _call_with_locked_envs(self, hook: Callable[..., None], state: TrainingState) -> None:
        self.train_envs.is_locked = self.eval_envs.is_locked = True
        hook(state)
        self.train_envs.is_locked = self.eval_envs.is_locked = False

    def _call_with_metrics(
        self, hook: Callable[..., None], state: TrainingState, metrics: MetricsRow
    ) -> None:
        """Call `hook` with a copy of `metrics`, and then add the valid new values to `metrics`."""
        edited_metrics = dict(metrics)
        hook(state, edited_metrics)
        for name, value in edited_metrics.items():
            if name in metrics and value is metrics[name]:
                continue
            is_builtin = name in metrics and name not in self._logged_names
            if is_builtin or name in _EVALUATION_METRICS:
                raise ConfigError(
                    f"a callback sets metrics[{name!r}], which the run logs. Choose another name."
                )
            metrics[name] = _convert_metric(name, value)
            self._logged_names.add(name)


def _convert_metric(name: Any, value: Any) -> float:
    """Return a logged value as a Python number, or raise `ConfigError`."""
    if not (isinstance(name, str) and name):
        raise ConfigError(f"a callback sets metrics[{name!r}]. A name must be a non-empty string.")
    scalar = to_scalar(to_numpy(value) if hasattr(value, "shape") else value)
    if not math.isfinite(scalar):
        raise ConfigError(
            f"a callback sets metrics[{name!r}] to {reprlib.repr(value)}. A metric must be one "
            "finite number. Log a statistic such as the mean, or omit the key."
        )
    return int(value) if isinstance(value, numbers.Integral) else scalar


def _to_byte_array(value: Any) -> np.ndarray:
    """Store text in an array, because the size of a checkpoint's JSON header is limited."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _from_byte_array(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
