"""The `Callback` base class, and the state of training that its hooks receive."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hybrid_search._utils.call_arguments import get_signature
from hybrid_search._utils.state import StateDict
from hybrid_search.storage.metrics_log import MetricsRow

if TYPE_CHECKING:
    from hybrid_search.storage.policy import Policy
    from hybrid_search.training.callbacks.env_instances import EnvInstances

_CLOCK_DECIMALS = 6
_ARGUMENTS_ATTRIBUTE = "_constructor_arguments"


@dataclass(kw_only=True, slots=True, eq=False)
class TrainingState:
    """The progress of a run, and the requests that callbacks make of the trainer.

    The trainer acts on requests between iterations.

    Attributes:
        iteration: The number of completed iterations, including those before a resume.
        env_steps: The number of training steps in those iterations.
        seconds: The training time at the end of the latest iteration.
        previous_metrics: The metrics of the iterations before a resume. The list is emptied after
            `on_train_start`, so that a long run does not keep its rows in memory.
        stop_reason: Why the run ends, or None if it continues or only pauses.
        persistent_stop_reason: The reason of the first persistent stop request. Checkpoints
            store it.
        is_pause_requested: Whether training will exit without finishing the run.
        is_checkpoint_requested: Whether a checkpoint will be saved after this iteration.
        is_interrupted: Whether the checkpoint being saved is due to a signal or a lost cluster.
        seed: The run's seed.
        run_directory: The run directory.
        get_policy: Returns a copy of the current policy, which later training does not change.
        train_envs: Sets attributes and calls methods on every instance of the training env.
        eval_envs: The same for the periodic evaluations. The final evaluation always uses the env
            as the settings describe it, so that `final_return` is comparable between runs.
    """

    iteration: int = 0
    env_steps: int = 0
    seconds: float = 0.0
    previous_metrics: list[MetricsRow] = field(default_factory=list)
    stop_reason: str | None = None
    persistent_stop_reason: str | None = None
    is_pause_requested: bool = False
    is_checkpoint_requested: bool = False
    is_interrupted: bool = False
    seed: int = field(init=False, repr=False)
    run_directory: Path = field(init=False, repr=False)
    get_policy: Callable[[], Policy] = field(init=False, repr=False)
    train_envs: EnvInstances = field(init=False, repr=False)
    eval_envs: EnvInstances = field(init=False, repr=False)
    _clock_origin: float = field(default=0.0, init=False, repr=False)

    def request_stop(self, reason: str = "callback", *, persistent: bool = True) -> None:
        """Finish the run after the current iteration.

        Args:
            reason: The `stop_reason` of the summary. The first request determines it.
            persistent: Whether the checkpoint stores the request, so that neither a resume nor a
                larger budget continues the run. Pass False if the callback derives the request
                from `previous_metrics` again in `on_train_start`.

        Raises:
            ValueError: If `reason` is not a non-empty string.
        """
        if not (isinstance(reason, str) and reason):
            raise ValueError(f"reason={reason!r} must be a non-empty string, for `stop_reason`.")
        self.stop_reason = self.stop_reason or reason
        if persistent:
            self.persistent_stop_reason = self.persistent_stop_reason or reason
        self.is_checkpoint_requested = True

    def request_pause(self) -> None:
        """Save a checkpoint after the current iteration and exit, so that the run can resume."""
        self.is_pause_requested = True
        self.is_checkpoint_requested = True

    def request_checkpoint(self) -> None:
        """Save a checkpoint after the current iteration."""
        self.is_checkpoint_requested = True

    def start_clock(self) -> None:
        """Start the training clock at the current value of `seconds`."""
        self._clock_origin = time.perf_counter() - self.seconds

    def read_clock(self) -> float:
        """Return the training time so far, in seconds."""
        return round(time.perf_counter() - self._clock_origin, _CLOCK_DECIMALS)

    def exclude_time(self, seconds: float) -> None:
        """Exclude time that a callback has just spent from the training time."""
        self._clock_origin += seconds


class Callback:
    """The base class of objects that observe and control training. Every hook is optional.

    Each start or resume of a run calls `on_train_start`, then for each iteration `on_evaluation`
    (if the policy was evaluated), `on_iteration_end` and `on_checkpoint` (if one was saved), and
    finally `on_train_end`. There is no hook for each env step, because steps run in kernels and
    worker processes; use an env wrapper for that.

    A callback whose behavior depends on earlier iterations needs `state_dict` and
    `load_state_dict`, or a resumed run will differ from an uninterrupted one.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record the constructor's arguments, which are part of a run's identity."""
        callback = super().__new__(cls)
        vars(callback)[_ARGUMENTS_ATTRIBUTE] = _copy_containers((args, kwargs))
        return callback

    def on_train_start(self, state: TrainingState) -> None:
        """Handle the start or the resume of a run, before any new iteration.

        On a resume, the checkpoint takes precedence over any change that this hook makes to the
        envs or to the content of `state_dict`.
        """

    def on_evaluation(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Handle an iteration whose policy was evaluated; `metrics` has its `eval_return`."""

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Handle a completed iteration. Numbers added to `metrics` are logged with the others."""

    def on_checkpoint(self, state: TrainingState) -> None:
        """Handle a checkpoint that has just been saved."""

    def on_train_end(self, state: TrainingState) -> None:
        """Handle a stop or a pause, before any final evaluation. An exception skips this hook."""

    def is_policy_feasible(self, info: dict[str, float]) -> bool:
        """Return whether an evaluated policy may become the run's best policy.

        Args:
            info: The means of the `info` values of the evaluation's episodes, such as `cost_sum`.
        """
        return True

    def state_dict(self) -> StateDict:
        """Return the state that checkpoints store.

        It may contain None, numbers, strings, NumPy arrays and tensors, in lists, tuples and dicts.
        """
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""


def get_constructor_arguments(callback: Callback) -> dict[str, Any]:
    """Return the arguments with which `callback` was created, including defaults, by name."""
    args, kwargs = vars(callback)[_ARGUMENTS_ATTRIBUTE]
    bound_arguments = get_signature(type(callback)).bind(*args, **kwargs)
    bound_arguments.apply_defaults()
    return bound_arguments.arguments


class CallbackList(Callback):
    """Calls each hook of several callbacks, in order."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        """Collect only the hooks that `callbacks` override, to minimize per-iteration overhead."""
        self._train_start_hooks = _get_overridden_hooks(callbacks, "on_train_start")
        self._evaluation_hooks = _get_overridden_hooks(callbacks, "on_evaluation")
        self._iteration_end_hooks = _get_overridden_hooks(callbacks, "on_iteration_end")
        self._checkpoint_hooks = _get_overridden_hooks(callbacks, "on_checkpoint")
        self._train_end_hooks = _get_overridden_hooks(callbacks, "on_train_end")

    def on_train_start(self, state: TrainingState) -> None:
        """Call `on_train_start` of each callback."""
        for hook in self._train_start_hooks:
            hook(state)

    def on_evaluation(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Call `on_evaluation` of each callback."""
        for hook in self._evaluation_hooks:
            hook(state, metrics)

    def on_iteration_end(self, state: TrainingState, metrics: MetricsRow) -> None:
        """Call `on_iteration_end` of each callback."""
        for hook in self._iteration_end_hooks:
            hook(state, metrics)

    def on_checkpoint(self, state: TrainingState) -> None:
        """Call `on_checkpoint` of each callback."""
        for hook in self._checkpoint_hooks:
            hook(state)

    def on_train_end(self, state: TrainingState) -> None:
        """Call `on_train_end` of each callback."""
        for hook in self._train_end_hooks:
            hook(state)


def _copy_containers(value: Any) -> Any:
    """Copy the lists, tuples and dicts in `value`, which a callback may change while it runs."""
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return type(value)(map(_copy_containers, value)) if type(value) in (list, tuple) else value


def _get_overridden_hooks(callbacks: Sequence[Callback], name: str) -> list[Callable[..., Any]]:
    """Return the bound hooks called `name`, except those that are the base class's no-op."""
    default_hook = getattr(Callback, name)
    hooks = [getattr(callback, name) for callback in callbacks]
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not default_hook]
