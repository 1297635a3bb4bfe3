"""A run directory loaded for analysis, with the measures that sweeps and reports derive from it."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_search.analysis.loading.discovery import is_holdout_run
from hybrid_search.envs.fingerprint import Fingerprint
from hybrid_search.errors import CorruptFileError
from hybrid_search.settings.base import flatten_dict, format_value
from hybrid_search.settings.run import get_identity_values
from hybrid_search.settings.stop import StopSettings
from hybrid_search.storage.code_version import CodeVersion
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.run_directory import RunDirectory

type Configuration = dict[str, str]
"""The settings that determine a run's results, except its seed, as text by dotted key."""


def get_configuration(settings: dict[str, Any]) -> Configuration:
    """Return the settings that all seeds of one experiment have in common.

    `preset` is omitted, because it is only a name for a set of other settings.

    Args:
        settings: A run's settings, nested or by dotted key.
    """
    return {
        key: format_value(value)
        for key, value in sorted(get_identity_values(settings).items())
        if key not in ("seed", "preset")
    }


def summarize_failure(failure: str) -> str:
    """Return the cause in a failure report as one line, also if the report is a traceback."""
    first_paragraph = failure.strip().split("\n\n")[0]
    return first_paragraph.splitlines()[-1]


def _is_summary_consistent(
    summary: dict[str, Any], settings: dict[str, Any], eval_rows: list[MetricsRow]
) -> bool:
    """Return whether the summary was written by the run with these settings and evaluations."""
    if not eval_rows or summary["seed"] != settings["seed"]:
        return False
    last_row = eval_rows[-1]
    is_last_iteration = last_row["iteration"] == summary["iterations"]
    return not is_last_iteration or last_row["seconds"] == summary["train_seconds"]


class TargetCrossing(NamedTuple):
    """The cost at which a run reached its target return."""

    env_steps: float
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Run:
    """The settings, results and learning curve of one run, finished or not.

    Attributes:
        path: The run directory.
        settings: The settings, by dotted key.
        summary: The contents of `summary.json`, or None until the run has finished.
        failure: The failure report, or None unless the run has failed.
        iterations: The iteration of each evaluation, of shape `[evaluations]`.
        env_steps: The training steps before each evaluation, of shape `[evaluations]`.
        seconds: The training time before each evaluation, of shape `[evaluations]`.
        eval_returns: The mean return of each evaluation, of shape `[evaluations]`.
        untrained_return: The evaluation before the first update, or None until the first iteration
            has been logged.
        env_fingerprint: The fingerprint of the evaluation env, if the run stored one.
        code: The version of the user's code and data.
        removed_settings: The non-null settings that an earlier release had, by dotted key.
    """

    path: Path
    settings: dict[str, Any]
    summary: dict[str, Any] | None
    failure: str | None
    iterations: np.ndarray
    env_steps: np.ndarray
    seconds: np.ndarray
    eval_returns: np.ndarray
    untrained_return: float | None = None
    env_fingerprint: Fingerprint | None = None
    code: CodeVersion = field(default_factory=CodeVersion)
    removed_settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a run directory, which may belong to a run that is still training.

        Raises:
            ConfigError: If `path` is not a run directory.
            CorruptFileError: If a file is corrupt, or the summary belongs to another run.
        """
        directory = RunDirectory(path)
        settings = flatten_dict(directory.read_config())
        summary = directory.read_summary()
        eval_rows = directory.read_metrics(
            required_key="eval_return", min_row_count=summary["iterations"] if summary else 0
        )

        def read_column(key: str) -> np.ndarray:
            return np.array([row[key] for row in eval_rows], float)

        try:
            iterations = read_column("iteration")
            env_steps = read_column("env_steps")
            seconds = read_column("seconds")
            eval_returns = read_column("eval_return")
            untrained_return = eval_rows[0]["untrained_return"] if eval_rows else None
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptFileError(f"{directory.metrics_path} is corrupt ({error!r}).") from None
        if summary and not _is_summary_consistent(summary, settings, eval_rows):
            raise CorruptFileError(f"{directory.summary_path} belongs to another run.")
        metadata = directory.read_metadata()
        return cls(
            path=path,
            settings=settings,
            summary=summary,
            failure=directory.read_failure(),
            iterations=iterations,
            env_steps=env_steps,
            seconds=seconds,
            eval_returns=eval_returns,
            untrained_return=untrained_return,
            env_fingerprint=metadata.get("envs", {}).get("eval"),
            code=CodeVersion.from_json(metadata.get("code")),
            removed_settings=directory.read_removed_settings(),
        )

    @property
    def algorithm(self) -> str:
        """The algorithm's name, without the module prefix of a user-defined one."""
        return self.settings["algo.name"].rpartition(":")[2]

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self.settings["seed"]

    @property
    def state(self) -> str:
        """One of `finished`, `running`, `stopped` and `failed`."""
        return "finished" if self.summary else RunDirectory(self.path).get_state()

    @property
    def is_holdout(self) -> bool:
        """Whether a sweep ran it on a holdout seed."""
        return is_holdout_run(self.path)

    @property
    def trial_name(self) -> str:
        """The name of the parent directory, which in a sweep is `trial-NNNN`."""
        return self.path.absolute().parent.name

    @property
    def progress(self) -> np.ndarray:
        """The fraction of the budget used at each evaluation, of shape `[evaluations]`."""
        stop_values = {name: self.settings[f"stop.{name}"] for name in StopSettings.model_fields}
        stop = StopSettings(**stop_values)
        return np.array(
            list(map(stop.compute_progress, self.iterations, self.env_steps, strict=True))
        )

    @property
    def target_return(self) -> float | None:
        """`stop.target_return`, or else the reward threshold that Gymnasium registers."""
        if self.settings["stop.target_return"] is not None:
            return self.settings["stop.target_return"]
        return self.summary["reward_threshold"] if self.summary else None

    @property
    def is_solved(self) -> bool:
        """Whether the final return reaches Gymnasium's threshold, or else the run's target."""
        if self.summary is None:
            return False
        threshold = self.summary["reward_threshold"]
        if threshold is None:
            threshold = self.target_return
        return threshold is not None and self.summary["final_return"] >= threshold

    @cached_property
    def configuration(self) -> Configuration:
        """The settings that this run shares with the other seeds of its experiment."""
        return get_configuration(self.settings)

    @cached_property
    def full_configuration(self) -> Configuration:
        """`configuration` with `removed_settings`. Runs are pooled only if this is equal."""
        return get_configuration(self.settings | self.removed_settings)

    def find_target_crossing(self) -> TargetCrossing | None:
        """Find when `stop.target_streak` consecutive evaluations first reached the target.

        Returns:
            The cost at the last evaluation of that streak, or None if there is no such streak.
        """
        streak_length = self.settings["stop.target_streak"] or 1
        target_return = self.target_return
        if target_return is None or len(self.eval_returns) < streak_length:
            return None
        is_success = self.eval_returns >= target_return
        is_streak_start = np.convolve(is_success, np.ones(streak_length), "valid") == streak_length
        if not is_streak_start.any():
            return None
        end_index = int(is_streak_start.argmax()) + streak_length - 1
        return TargetCrossing(float(self.env_steps[end_index]), float(self.seconds[end_index]))

    def compute_return_auc(self, budget: float) -> float:
        """Return the area under a finished run's learning curve, divided by the budget.

        The curve is a step function that holds each evaluation until the next, starting with the
        untrained policy's. After the run has stopped, its policy no longer changes, so the curve
        holds the final return.

        Args:
            budget: The number of env steps over which to integrate.
        """
        assert self.summary is not None
        assert self.untrained_return is not None
        boundaries = np.concatenate([[0], self.env_steps, [self.summary["env_steps"], np.inf]])
        interval_lengths = np.diff(np.minimum(boundaries, budget))
        interval_returns = np.concatenate(
            [[self.untrained_return], self.eval_returns, [self.summary["final_return"]]]
        )
        return float(interval_returns @ interval_lengths / budget)
