"""The text that reports a finished run, and its policies, on the command line."""

from collections.abc import Mapping
from typing import Any

from hybrid_search.analysis.tables import format_info, format_return
from hybrid_search.storage.policy_location import PolicyLocation, locate_policy
from hybrid_search.storage.run_directory import RunDirectory

_STEP_COUNT_LABELS = {
    "env_steps": "training",
    "eval_steps": "evaluation",
    "final_steps": "final episodes",
    "overhead_steps": "checks and other overhead",
}


def format_result(run_directory: RunDirectory) -> str:
    """Return the lines that report the finished run in `run_directory`."""
    summary = run_directory.read_summary()
    assert summary is not None
    lines = [
        f"final return {format_return(summary['final_return'], summary['final_return_std'])} "
        f"(mean ± standard deviation of {summary['final_episodes']} fresh episodes)",
        f"stopped on {summary['stop_reason']} after {summary['iterations']:,} iterations, "
        f"{summary['env_steps']:,} env steps and {summary['train_seconds']:.1f} s",
    ]
    init_from = summary["init_from"] or {}
    if "function" in init_from:
        step_count = init_from["cloning_steps"]
        lines.append(f"the first {step_count:,} of those steps cloned {init_from['function']}")
    if "total_env_steps" in summary:
        lines.append(_format_step_counts(summary))
    if summary["info"]:
        lines.append(format_info(summary["info"]))
    lines.append(f"policy: {describe_policy(locate_policy(run_directory.path))}")
    if not summary.get("is_best_feasible", True):
        lines.append("INFEASIBLE: a callback's is_policy_feasible rejected that policy.")
    lines.append(f"run directory: {run_directory.path}")
    return "\n".join(lines)


def _format_step_counts(summary: Mapping[str, Any]) -> str:
    counts = ", ".join(f"{label} {summary[key]:,}" for key, label in _STEP_COUNT_LABELS.items())
    return f"total env steps: {summary['total_env_steps']:,} ({counts})"


def is_best_an_earlier_policy(summary: Mapping[str, Any]) -> bool:
    """Return whether a finished run's best policy is another one than its last."""
    return summary["best_return"] != summary["final_return"]


def describe_policy(location: PolicyLocation) -> str:
    """Say which policy of its run `location` is and, if the run has finished, give its return."""
    if location.path == location.directory.path:
        return str(location.path)
    summary = location.directory.read_summary()
    if summary is None:
        if location.is_best:
            return "the best so far of an unfinished run, by its periodic evaluations"
        return "the last of an unfinished run, from its latest checkpoint"
    final_return = format_return(summary["final_return"])
    if not is_best_an_earlier_policy(summary):
        return f"the last, with return {final_return}; no earlier one was found to be better"
    best_return = format_return(summary["best_return"])
    if not location.is_best:
        return f"the last, with return {final_return}; the best has {best_return}"
    return (
        f"the best, from step {summary['best_env_steps']:,}, with return {best_return}; "
        f"the last has {final_return} (--last, or best=False)"
    )
