"""Fits a new sweep to its budget: shortens a tuning sweep's runs, and rejects too small a budget.

Evaluations need no scaling, since their `auto` sizes follow the run length.
"""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hybrid_search.config.default_rule import compute_min_useful_budget
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError
from hybrid_search.settings.run import RunSettings, TrackerSettings
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.scheduling.budget import SAFETY_FACTOR
from hybrid_search.sweep.scheduling.run_cost import RunCostModel
from hybrid_search.sweep.settings import DEFAULT_OBJECTIVE_STEPS
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training

TARGET_RUN_COUNT = 40
"""The number of whole runs that should fit the budget."""
MIN_ITERATIONS = 8
"""The fewest whole iterations of the default settings to which a run is shortened."""

_MIN_SEARCH_RUNS = 6
"""The fewest whole runs that a search with shortened runs must afford, besides its holdout."""
_MIN_SEQUENTIAL_RUNS = 8
"""The rungs, the finalists' seeds and the holdout follow each other, whatever the job count."""
_MIN_SEQUENTIAL_PHASES = 2
"""The holdout follows the search, whatever the job count."""
_STEP_SUGGESTION_FACTOR = 1.02
_TIME_SUGGESTION_FACTOR = 1.5
"""A suggested budget exceeds the minimum by these factors, since the next measurement differs."""
_MAX_CALIBRATION_SECONDS = 3.0
_CALIBRATION_TIMEOUT_DIVISOR = 50
_CALIBRATION_STEPS_DIVISOR = 200
_UNREACHABLE_STEP_COUNT = 2**62


def build_calibration_settings(plan: SweepPlan, *, is_local: bool) -> RunSettings:
    """Return the settings of the run that measures the speed of the defaults under a timeout.

    Args:
        plan: The sweep's plan.
        is_local: Whether the sweep's runs train on this machine. If not, the calibration uses the
            CPU, since a cluster's login node has no GPU.
    """
    settings = plan.reference_settings
    sweeper = plan.sweeper
    assert sweeper.timeout is not None
    max_seconds = min(_MAX_CALIBRATION_SECONDS, sweeper.timeout / _CALIBRATION_TIMEOUT_DIVISOR)
    limits = {"max_seconds": max_seconds, "allow_overshoot": True}
    if sweeper.max_env_steps:
        limits["max_env_steps"] = math.ceil(sweeper.max_env_steps / _CALIBRATION_STEPS_DIVISOR)
    evaluation = {"every_steps": _UNREACHABLE_STEP_COUNT, "episodes": 1, "final_episodes": 1}
    return settings.model_copy(
        update={
            "algo": settings.algo.without_warmup(),
            "stop": settings.stop.model_copy(update=limits),
            "eval": settings.eval.model_copy(update=evaluation),
            "tracker": TrackerSettings(name="none"),
            "workers": settings.workers or 1,
            "device": settings.device if is_local else "cpu",
        }
    )


def run_calibration(env_factory: EnvFactory | None, *, settings: RunSettings) -> dict[str, Any]:
    """Train a run in a temporary directory, and return its summary. This runs in a worker."""
    options = RunOptions(env_factory=env_factory, quiet=True)
    with tempfile.TemporaryDirectory() as temporary_path:
        return run_training(settings, RunDirectory(temporary_path), options).read_summary() or {}


@dataclass(frozen=True, kw_only=True)
class TimeEstimate:
    """What a tuning sweep with a timeout knows after its calibration.

    Attributes:
        steps_per_second: The speed of one run.
        seconds_left: The seconds until the sweep's deadline.
        job_count: The number of runs that train at the same time.
    """

    steps_per_second: float
    seconds_left: float
    job_count: int


class BudgetScaler:
    """Checks a new sweep's budget, and chooses the length of its runs.

    Args:
        plan: The sweep's plan, with the user's own run length.
        cost_model: The cost of a run.
        can_shorten: Whether the runs may be shortened.
    """

    def __init__(self, plan: SweepPlan, cost_model: RunCostModel, *, can_shorten: bool) -> None:
        self._plan = plan
        self._cost_model = cost_model
        self._can_shorten = can_shorten
        settings = plan.reference_settings
        stop = settings.stop
        self._max_train_steps = stop.max_env_steps or DEFAULT_OBJECTIVE_STEPS
        self._min_train_steps = self._max_train_steps
        search_run_count = plan.min_search_run_count
        if can_shorten:
            min_train_steps = _round_up_to_two_digits(
                max(
                    MIN_ITERATIONS * cost_model.iteration_steps, compute_min_useful_budget(settings)
                )
            )
            self._min_train_steps = min(self._max_train_steps, min_train_steps)
            search_run_count = max(search_run_count, int(min(_MIN_SEARCH_RUNS, plan.trial_count)))
        self._min_run_count = search_run_count + plan.min_holdout_run_count
        self._is_cost_known = can_shorten or bool(stop.max_env_steps and not stop.may_end_early)

    def check_step_budget(self, spent_steps: int) -> None:
        """Raise `ConfigError` if `hydra.sweeper.max_env_steps` cannot pay for the fewest runs.

        Args:
            spent_steps: The env steps that the sweep's own probes have taken.
        """
        max_env_steps = self._plan.sweeper.max_env_steps
        if not (max_env_steps and self._is_cost_known):
            return
        run_steps = self._cost_model.estimate_steps(self._min_train_steps)
        min_steps = spent_steps + SAFETY_FACTOR * self._min_run_count * run_steps
        if max_env_steps < min_steps:
            suggested_steps = _round_up_to_two_digits(_STEP_SUGGESTION_FACTOR * min_steps)
            raise ConfigError(
                f"hydra.sweeper.max_env_steps={max_env_steps} is too small: "
                f"{self._describe_min_runs()}, and each takes up to {run_steps:,} env steps with "
                "its evaluations and probes. Use at least hydra.sweeper.max_env_steps="
                f"{suggested_steps}{self._format_alternative()}."
            )

    def check_timeout(self, time_estimate: TimeEstimate) -> None:
        """Raise `ConfigError` if `hydra.sweeper.timeout` is too short for the fewest runs."""
        timeout = self._plan.sweeper.timeout
        assert timeout is not None
        run_steps = self._cost_model.estimate_steps(self._min_train_steps)
        run_seconds = run_steps / time_estimate.steps_per_second if self._is_cost_known else 0
        round_count = max(_MIN_SEQUENTIAL_PHASES, self._min_run_count / time_estimate.job_count)
        min_seconds = round_count * run_seconds
        if time_estimate.seconds_left > min_seconds:
            return
        fixed_seconds = timeout - time_estimate.seconds_left
        suggested_timeout = _round_up_to_two_digits(
            _TIME_SUGGESTION_FACTOR * (fixed_seconds + min_seconds)
        )
        reason = f"starting, compiling and stopping take {fixed_seconds:,.0f} s"
        if self._is_cost_known:
            reason += f", {self._describe_min_runs()}, and each takes about {run_seconds:.2g} s"
        raise ConfigError(
            f"hydra.sweeper.timeout={timeout:g} is too short: {reason}. Use at least "
            f"hydra.sweeper.timeout={suggested_timeout}{self._format_alternative()}."
        )

    def compute_train_steps(self, time_estimate: TimeEstimate | None) -> int:
        """Return the `stop.max_env_steps` with which about `TARGET_RUN_COUNT` runs fit.

        It is at most the user's value. It allows at least `MIN_ITERATIONS` iterations, even if
        fewer runs then fit.
        """
        run_steps = (self._plan.sweeper.max_env_steps or math.inf) / TARGET_RUN_COUNT
        if time_estimate:
            fraction = min(time_estimate.job_count / TARGET_RUN_COUNT, 1 / _MIN_SEQUENTIAL_RUNS)
            run_seconds = fraction * time_estimate.seconds_left
            run_steps = min(run_steps, run_seconds * time_estimate.steps_per_second)
        for train_steps in _iter_rounded_descending(self._max_train_steps, self._min_train_steps):
            if self._cost_model.estimate_steps(train_steps) <= run_steps:
                return train_steps
        return self._min_train_steps

    def _describe_min_runs(self) -> str:
        holdout = " and its holdout need" if self._plan.min_holdout_run_count else " needs"
        return (
            f"the search{holdout} at least {self._min_run_count} runs of "
            f"{self._min_train_steps:,} training steps"
        )

    def _format_alternative(self) -> str:
        if self._can_shorten or not self._is_cost_known:
            return ""
        return ", or a smaller stop.max_env_steps"


def _get_rounding_unit(value: float) -> int:
    """Return the unit of the second significant digit of `value`, but at least 1."""
    return 10 ** max(0, len(str(int(value))) - 2)


def _round_up_to_two_digits(value: float) -> int:
    """Round up to an integer with two significant digits."""
    unit = _get_rounding_unit(value)
    return math.ceil(value / unit) * unit


def _iter_rounded_descending(start: int, stop: int) -> Iterator[int]:
    """Yield `start`, and then each smaller integer with two significant digits above `stop`."""
    value = start
    while value > stop:
        yield value
        value -= 1
        value -= value % _get_rounding_unit(value)
