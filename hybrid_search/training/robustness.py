"""Evaluates policies in several conditions, for `hybrid-search eval` and `evaluate`."""

import logging
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid_search._utils.worker_main import check_not_imported_by_worker
from hybrid_search.analysis.playback import Playback
from hybrid_search.analysis.playback_jobs import PlaybackResult, run_playbacks
from hybrid_search.analysis.policy_sources import (
    LoadedFunction,
    PolicyGroups,
    TrainedPolicy,
    load_policies,
)
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.training.code_guard import enter_run_context
from hybrid_search.training.conditions import create_cells

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

MAX_EPISODES = 10_000_000
"""The limit on the episodes of one evaluation, all of which are kept in memory."""

# Where the runs' seeds differ, one of them would favour its run, which selected a policy on it.
_HOLDOUT_SEED = 1_000_000


def select_seed(groups: PolicyGroups) -> int:
    """Return the default seed of an evaluation: that of all its runs, if they have one."""
    policies = [policy for group in groups.values() for policy in group]
    seeds = {policy.config["seed"] for policy in policies if isinstance(policy, TrainedPolicy)}
    return _HOLDOUT_SEED if len(seeds) > 1 else min(seeds, default=0)


def warn_about_changed_envs(groups: PolicyGroups) -> None:
    """Log a warning for each group whose env's code or data has changed since training."""
    for policy, *_ in groups.values():
        if isinstance(policy, TrainedPolicy) and policy.run_directory:
            with enter_run_context(policy.run_directory, warn_if_changed=True):
                pass


class Evaluation:
    """Policies × conditions on shared seeds. The constructor takes `evaluate`'s arguments.

    Attributes:
        cells: Each policy in each condition.
        seed: The seed from which the episodes' seeds are derived.
    """

    def __init__(
        self,
        groups: PolicyGroups,
        overrides: Sequence[str],
        *,
        env_factory: EnvFactory | None = None,
        seed: int | None,
        wrap_functions: bool,
        baseline: str | None,
        output_directory: Path | None,
    ) -> None:
        """Validate the arguments, and resolve the env of each cell."""
        self.cells = create_cells(groups, overrides, env_factory, wrap_functions=wrap_functions)
        self.seed = select_seed(groups) if seed is None else seed
        self._baseline = _select_baseline(groups, baseline)
        self._output_directory = output_directory
        if output_directory:
            from hybrid_search.analysis.robustness_files import check_output_directory

            check_output_directory(output_directory)
        if not (overrides or env_factory):
            warn_about_changed_envs(groups)

    def run_cells(self, episode_count: int, worker_count: int | None) -> list[PlaybackResult]:
        """Return the result of each cell.

        Raises:
            HybridSearchError: If an env's settings are invalid, or every cell has failed.
        """
        if episode_count * len(self.cells) > MAX_EPISODES:
            raise ConfigError(
                f"episodes={episode_count} in {len(self.cells):,} evaluation(s) exceeds the limit "
                f"of {MAX_EPISODES:,} episodes. Lower it, or list fewer policies or conditions."
            )
        playbacks = [
            Playback(cell.policy, cell.env, self.seed, episode_count) for cell in self.cells
        ]
        results = run_playbacks(playbacks, worker_count)
        errors = [result for result in results if isinstance(result, HybridSearchError)]
        if len(errors) == len(results):
            raise errors[0]
        return results

    def create_table(
        self, results: Sequence[PlaybackResult], metrics: Sequence[str]
    ) -> pd.DataFrame:
        """Summarize the results of `run_cells`, and write the files if there is a directory."""
        from hybrid_search.analysis.objectives import INFO_PREFIX
        from hybrid_search.analysis.robustness_files import write_robustness_files
        from hybrid_search.analysis.robustness_table import (
            CellResult,
            select_info_columns,
            summarize_cells,
        )

        cell_results = [
            CellResult(cell.label, cell.run_path, cell.condition, cell.env.values, result)
            for cell, result in zip(self.cells, results, strict=True)
        ]
        table = summarize_cells(cell_results, self._baseline, self.seed)
        for name in metrics:
            if INFO_PREFIX + name.removeprefix(INFO_PREFIX) not in table:
                known_names = ", ".join(select_info_columns(table)) or "none"
                logger.warning(f"The env has no metric {name}. Its main ones are: {known_names}.")
        if self._output_directory:
            write_robustness_files(self._output_directory, table, cell_results, metrics)
        return table


def _select_baseline(groups: PolicyGroups, requested_label: str | None) -> str:
    if requested_label is None:
        functions = [
            label for label, group in groups.items() if isinstance(group[0], LoadedFunction)
        ]
        return next(iter(functions or groups))
    for label in (requested_label, str(Path(requested_label))):
        if label in groups:
            return label
    raise ConfigError(f"baseline={requested_label} is not a policy. Choose from {list(groups)}.")


def _list_sources(policies: Any) -> list[tuple[str | None, Any]]:
    """Return the label and the source of each policy. A result of `train` or `tune` is a tuple."""
    items: list[tuple[str | None, Any]]
    if isinstance(policies, Mapping):
        items = [(str(label), source) for label, source in policies.items()]
    elif isinstance(policies, list | tuple) and not hasattr(policies, "folder"):
        items = [(None, source) for source in policies]
    else:
        items = [(None, policies)]
    if not items:
        raise ConfigError("`policies` is empty. Give a run directory or a function.")
    return [
        (label, getattr(source, "folder", source) if isinstance(source, tuple) else source)
        for label, source in items
    ]


def evaluate(
    policies: Any,
    env: str | EnvFactory | None = None,
    overrides: Sequence[str] = (),
    *,
    episodes: int = 100,
    seed: int | None = None,
    baseline: str | None = None,
    best: bool | None = None,
    wrap_functions: bool = False,
    workers: int | None = None,
    out: str | os.PathLike[str] | None = None,
    metrics: Sequence[str] = (),
) -> pd.DataFrame:
    """Evaluate policies in several conditions on the same episodes, as `hybrid-search eval` does.

    Args:
        policies: One policy, a list of them, or a dict of them by label. A policy is a run
            directory, a policy file, a `Policy`, a result of `train`, a `module:function`
            reference, or a callable from an observation to an action. A directory of runs, or a
            result of `multirun` or `tune`, gives one policy for each configuration, with its seeds
            pooled.
        env: An env as for `train`, which replaces the runs' envs. A function gets `env.kwargs` as
            keyword arguments. It is required if there is no run, or if a run was trained on one.
        overrides: Changes to the env, such as `["env.kwargs.g=8,10,12"]`. Each combination of the
            listed values is a condition.
        episodes: The number of episodes of each policy in each condition.
        seed: The seed from which the episodes' seeds are derived. The default is the runs' seed if
            they have the same one.
        baseline: The label of the policy that differences refer to. The default is the first
            function, or else the first policy.
        best: True uses each run's best policy and False its last. None uses the one that
            `load_policy` returns.
        wrap_functions: Whether a function gets the env with the first run's `env.wrappers`, and not
            the bare env.
        workers: The number of processes, or None for one on each core. It changes no result.
        out: A directory for `robustness.csv`, `episodes.csv` and the figure, or None.
        metrics: The `info` metrics to plot, such as `cost_max`. The default is the last values and
            the sums.

    Returns:
        One row for each policy in each condition. Its main columns are `policy`, `condition`,
        `mean_return`, `return_low`, `return_high`, `worst_decile`, `difference`, `difference_low`,
        `difference_high` and `info.NAME`. If a policy or an env raised, the row's `error` has the
        message.

    Raises:
        HybridSearchError: If an argument is invalid, or every evaluation has failed.

    Example:
        >>> table = hybrid_search.evaluate(
        ...     {"ppo": "outputs/pendulum", "idle": lambda observation: 0.0},
        ...     overrides=["env.kwargs.g=8,10,12"],
        ... )
    """
    check_not_imported_by_worker()
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of strings, such as [{overrides!r}].")
    if not (env is None or isinstance(env, str) or callable(env)):
        raise ConfigError(f"env={env} is an instance. Pass a function that builds one instead.")
    limits = [("episodes", episodes, 1), ("seed", seed, 0), ("workers", workers, 1)]
    for name, value, minimum in limits:
        is_default = value is None and name != "episodes"
        if not (is_default or (isinstance(value, Integral) and value >= minimum)):
            raise ConfigError(f"{name}={value!r} must be an integer of at least {minimum}.")

    evaluation = Evaluation(
        load_policies(_list_sources(policies), best=best),
        [f"env={env}", *overrides] if isinstance(env, str) else overrides,
        env_factory=env if callable(env) else None,
        seed=seed,
        wrap_functions=wrap_functions,
        baseline=baseline,
        output_directory=None if out is None else Path(out),
    )
    results = evaluation.run_cells(episodes, workers)
    table = evaluation.create_table(results, [metrics] if isinstance(metrics, str) else metrics)
    for row in table[table["error"].notna()].itertuples():
        logger.warning(f"{row.policy} failed with {row.condition}: {row.error}")
    return table
