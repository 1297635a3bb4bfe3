"""The result files that a sweep writes, and the summary that it prints at its end."""

import shlex
from contextlib import suppress
from typing import Any

from hybrid_search._utils.info_keys import DETAIL_SUFFIXES, SUM_SUFFIX
from hybrid_search.analysis.objectives import INFO_PREFIX
from hybrid_search.analysis.tables import format_cell, to_csv, to_text
from hybrid_search.envs.fingerprint import compute_digest
from hybrid_search.settings.base import format_value
from hybrid_search.storage.files import translate_write_errors, write_atomically
from hybrid_search.storage.policy_location import LAST_POLICY_MARKER
from hybrid_search.storage.run_directory import to_yaml
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.own_settings import load_own_settings
from hybrid_search.sweep.results.store import quarantine_path
from hybrid_search.sweep.results.summary import ResultRow, SweepSummary
from hybrid_search.sweep.results.trial import Trial, TrialState

_MAX_PRINTED_ROWS = 30
_MAX_PRINTED_SEARCH_ROWS = 10
_MAX_PRINTED_TUNING_KEYS = 4
_BEST_CONFIG_FILE = "best.yaml"
_BEST_CONFIG_HEADER = (
    "# The sweep's winner. Run it with: python -m hybrid_search.run -cn THIS_FILE\n"
)
_LAST_POLICY_NOTE = (
    "The sweep measured policy.safetensors, so this directory refers to that policy.\n"
    "best.safetensors was selected by its return alone, and may violate a constraint.\n"
)
_CHECKSUM_PREFIX = "# checksum "
_FAILURE_MESSAGES = {
    TrialState.FAILED: "failed. To try them again, add hydra.sweeper.retry_failed=true.",
    TrialState.INTERRUPTED: "were interrupted. The same command continues them.",
}


def save_outputs(summary: SweepSummary) -> None:
    """Write `results.csv`, `best.yaml` and the link `best` for the current ranking."""
    _mark_measured_policies(summary)
    write_atomically(summary.plan.directory / "results.csv", to_csv(summary.to_rows()))
    _save_best_config(summary)
    with suppress(OSError):  # Without symbolic links, the user still has the printed path.
        _link_best_run(summary)


def format_failure_counts(summary: SweepSummary) -> str:
    """Return how many trials failed or were interrupted, and how to continue them."""
    states = [trial.state for trial in summary.failed_trials]
    return " ".join(
        f"{states.count(state)} of {len(summary.ranking)} trials {message}"
        for state, message in _FAILURE_MESSAGES.items()
        if state in states
    )


def format_summary(summary: SweepSummary) -> str:
    """Return the ranking, the failures, the winner and the output paths as text."""
    plan = summary.plan
    rows = summary.to_rows()
    best_run = summary.find_best_run()
    lines = _format_ranking(plan, rows) if rows else ["No trial has been run."]
    lines += summary.notices
    lines += _format_exclusions(summary)
    lines += _format_failures(summary)
    lines += _format_pareto_front(summary, rows)
    lines += _format_holdout(summary, rows)
    if plan.sweeper.has_budget and best_run is None:
        lines.append("No run could finish within the budget. A larger budget continues them.")
    elif plan.is_grid and len(rows) < plan.trial_count:
        lines.append(f"The budget allowed {len(rows):,} of the grid's {plan.trial_count:,} trials.")
    limit = plan.sweeper.max_env_steps
    limit_text = f" of {limit:,}" if limit else ""
    lines.append(f"env steps: {summary.total_steps:,}{limit_text}, evaluation and probing included")
    if summary.best_trial:
        lines += _format_run_length(plan, summary.best_trial)
        config_path = shlex.quote(str(plan.directory / _BEST_CONFIG_FILE))
        lines.append(f"run the best with: hybrid-search train -cn {config_path}")
    if best_run:
        lines.append(f"its best trained policy: {best_run}")
    lines.append(f"sweep directory: {plan.directory}")
    if warning := summary.format_warning():  # It comes last, where it cannot be overlooked.
        lines += ["", warning]
    return "\n".join(lines)


def _mark_measured_policies(summary: SweepSummary) -> None:
    """Make each run refer to its last policy, if a constraint or a second objective measures it."""
    objective = summary.plan.objective
    if not (objective.constraints or objective.secondary):
        return
    for trial in summary.ranking:
        for run in summary.list_finished_runs(trial):
            marker_path = run.path / LAST_POLICY_MARKER
            if not marker_path.exists():
                write_atomically(marker_path, _LAST_POLICY_NOTE)


def _was_edited(config_text: str) -> bool:
    """Return whether the text of a `best.yaml` differs from what the sweep wrote."""
    content, prefix, checksum = config_text.rpartition(_CHECKSUM_PREFIX)
    if not prefix:
        return not config_text.startswith(_BEST_CONFIG_HEADER)
    return checksum.strip() != compute_digest(content)


def _get_own_settings(plan: SweepPlan, trial: Trial) -> dict[str, Any]:
    """Return the user's values of the settings that tuning has replaced in a trial's runs."""
    if not plan.sweeper.tune:
        return {}
    own_settings = load_own_settings(plan, plan.space.get_combination_name(trial.params))
    return {key: value for key, value in own_settings.items() if key not in trial.params}


def _format_run_length(plan: SweepPlan, best_trial: Trial) -> list[str]:
    """Return a line on the run length of `best.yaml`, if the sweep's runs were shorter."""
    run_steps = plan.reference_settings.stop.max_env_steps
    own_steps = _get_own_settings(plan, best_trial).get("stop.max_env_steps", run_steps)
    if own_steps == run_steps:
        return []
    own_text = format_value(own_steps)
    return [f"The trials had stop.max_env_steps={run_steps}, and best.yaml has {own_text}."]


def _format_exclusions(summary: SweepSummary) -> list[str]:
    excluded_trials = [trial for trial in summary.ranking if trial.exclusion_reason]
    if not excluded_trials:
        return []
    example = excluded_trials[0]
    return [
        f"{len(excluded_trials):,} of {len(summary.ranking):,} trials were excluded without "
        f"training, such as trial {example.number}: {example.exclusion_reason}."
    ]


def _save_best_config(summary: SweepSummary) -> None:
    plan = summary.plan
    path = plan.directory / _BEST_CONFIG_FILE
    if path.exists() and _was_edited(path.read_text("utf-8", "replace")):
        quarantine_path(plan.directory, path, "it was edited")
    if summary.best_trial is None:
        with translate_write_errors(path):
            path.unlink(missing_ok=True)
        return
    seed = (plan.holdout_seeds or plan.seeds)[0]
    config = plan.build_standalone_settings(summary.best_trial.params, seed).to_dict()
    for key, value in _get_own_settings(plan, summary.best_trial).items():
        group, name = key.split(".")
        config[group][name] = value
    warning = summary.format_warning()
    header = f"{_BEST_CONFIG_HEADER}# {warning}\n" if warning else _BEST_CONFIG_HEADER
    content = header + to_yaml({"defaults": ["launch", "_self_"], **config, "seeds": None})
    write_atomically(path, f"{content}{_CHECKSUM_PREFIX}{compute_digest(content)}\n")


def _link_best_run(summary: SweepSummary) -> None:
    link = summary.plan.directory / "best"
    best_run = summary.find_best_run()
    target = best_run.relative_to(summary.plan.directory) if best_run else None
    if link.is_symlink() and link.readlink() != target:
        link.unlink()
    if target and not link.exists():
        link.symlink_to(target, target_is_directory=True)


def _get_column_titles(plan: SweepPlan) -> dict[str, str]:
    """Return the printed title of each column of `results.csv` that the ranking table shows."""
    swept_keys = plan.space.keys
    if plan.default_params and len(swept_keys) > _MAX_PRINTED_TUNING_KEYS:
        swept_keys = plan.space.swept_groups
    titles = {column: column for column in ("rank", "trial", "state", *swept_keys, "seeds")}
    titles["objective"] = plan.objective.name
    titles["objective_std"] = "std"
    titles |= plan.objective.get_column_titles()
    if "final_return" not in titles.values():
        titles["final_return"] = "final_return"
    if plan.rungs:
        for column in ("progress", "intermediate_value"):
            titles[column] = column
    return titles


def _format_ranking(plan: SweepPlan, rows: list[ResultRow]) -> list[str]:
    titles = _get_column_titles(plan)
    max_rows = _MAX_PRINTED_SEARCH_ROWS if plan.allocates_seeds else _MAX_PRINTED_ROWS
    table = [
        {title: row.get(column) for column, title in titles.items()} for row in rows[:max_rows]
    ]
    lines = [to_text(table)]
    if len(rows) > max_rows:
        lines.append(f"... and {len(rows) - max_rows:,} more in results.csv")
    objective = plan.objective
    if not objective.is_final:
        lines.append(f"({objective.name} over a common budget of {objective.steps:,} env steps)")
    if any(row["objective_std"] is not None for row in rows):
        lines.append("(std is the standard deviation over seeds)")
    if objective.constraints:
        bounds = ", ".join(map(str, objective.constraints))
        lines.append(f"(a trial is feasible if its means over seeds satisfy {bounds})")
    scores = [row["objective"] for row in rows if row["objective"] is not None]
    is_info = objective.name.startswith(INFO_PREFIX)
    is_last_step_value = is_info and not objective.name.endswith((SUM_SUFFIX, *DETAIL_SUFFIXES))
    if is_last_step_value and len(scores) > 1 and len(set(scores)) == 1:
        lines.append(
            f"All trials tie. {objective.name} is the value at an episode's last step; for its sum "
            f"over the episode, use hydra.sweeper.objective={objective.name}{SUM_SUFFIX}."
        )
    lines.extend(plan.manifest.notices)
    return lines


def _format_pareto_front(summary: SweepSummary, rows: list[ResultRow]) -> list[str]:
    """Return a table of the Pareto front, if the sweep has two objectives."""
    objective = summary.plan.objective
    if objective.secondary is None:
        return []
    front_rows = [row for row in rows if row["is_pareto_optimal"]]
    if not front_rows:
        return ["The Pareto front is empty, because no complete trial is feasible."]
    front_rows.sort(key=lambda row: -objective.to_maximized(row["objective"]))
    titles = _get_column_titles(summary.plan)
    columns = ["trial", *summary.plan.space.keys, "seeds", "objective", "objective_2"]
    table = [
        {titles[column]: row[column] for column in columns if column in titles}
        for row in front_rows[:_MAX_PRINTED_ROWS]
    ]
    heading = (
        f"Pareto front, {len(front_rows):,} of {len(rows):,} trials "
        f"(the winner is chosen by {objective.name}):"
    )
    lines = ["", heading, to_text(table)]
    if len(front_rows) > len(table):
        lines.append(f"... and {len(front_rows) - len(table):,} more in results.csv")
    return [*lines, ""]


def _format_failures(summary: SweepSummary) -> list[str]:
    lines = []
    for trial in summary.failed_trials[:_MAX_PRINTED_ROWS]:
        phase = " on unseen seeds" if trial in summary.holdouts.values() else ""
        lines.append(f"trial {trial.number} {trial.state}{phase}: {trial.failure_reason}")
    return lines


def _format_holdout(summary: SweepSummary, rows: list[ResultRow]) -> list[str]:
    """Return the lines on the results on unseen seeds, if there are any."""
    if summary.verdict:
        # The verdict has moved the two holdout candidates to the top of the ranking.
        return ["", _format_comparison(summary.plan, rows[:2]), summary.verdict]
    if summary.best_trial is None:
        return []
    row = rows[summary.ranking.index(summary.best_trial)]
    if not row.get("holdout_seeds"):
        return []
    tuning_score = f" ({format_cell(row['objective'])} in tuning)" if row["seeds"] else ""
    other_values = "".join(
        f"; {title} {format_cell(row[f'holdout_{column}'])}"
        for column, title in summary.plan.objective.get_column_titles().items()
        if column != "final_return"
    )
    return [
        f"winner: trial {row['trial']}, {summary.plan.objective.name} "
        f"{format_cell(row['holdout_objective'])} on {row['holdout_seeds']} unseen seeds"
        f"{tuning_score}; final return {format_cell(row['holdout_final_return'])}{other_values}"
    ]


def _format_comparison(plan: SweepPlan, rows: list[ResultRow]) -> str:
    """Return a table of settings and holdout results, with one column for each of `rows`."""
    rows_by_title = {
        "defaults" if row["is_default"] else f"trial {row['trial']}": row for row in rows
    }
    labels = {key: key for key in plan.space.keys if any(row[key] is not None for row in rows)}
    labels["holdout_seeds"] = "unseen seeds"
    labels["holdout_scored_steps"] = "training steps per run"
    labels["holdout_objective"] = f"{plan.objective.name} on them"
    labels["holdout_objective_std"] = "std over seeds"
    for column, title in plan.objective.get_column_titles().items():
        labels[f"holdout_{column}"] = f"{title} on them"
    table = [
        {"": label} | {title: row.get(column) for title, row in rows_by_title.items()}
        for column, label in labels.items()
    ]
    return to_text(table)
