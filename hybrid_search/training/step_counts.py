"""The count of every call of the env's `step` that a run has made, across resumes."""

from contextlib import suppress
from typing import TYPE_CHECKING

from hybrid_search._utils.state import StateDict
from hybrid_search.errors import CorruptFileError
from hybrid_search.settings.env import EnvSettings
from hybrid_search.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from hybrid_search.training.components import RunComponents
    from hybrid_search.training.run_envs import RunEnvs


def count_steps(components: RunComponents) -> dict[str, int]:
    """Return the step counts of `summary.json`. The components may already be closed.

    Returns:
        `env_steps`, `eval_steps`, `final_steps`, `overhead_steps` for all other calls, and
        their sum `total_env_steps`.
    """
    context = components.context
    evaluator = components.evaluator
    counts = {
        "env_steps": context.counters.env_steps,
        "eval_steps": evaluator.eval_steps,
        "final_steps": evaluator.final_steps,
    }
    total_steps = context.prior_step_count + context.executor.step_count + evaluator.step_count
    overhead_steps = total_steps - sum(counts.values())
    return counts | {"overhead_steps": overhead_steps, "total_env_steps": total_steps}


def count_probe_steps(envs: RunEnvs, settings: EnvSettings) -> int:
    """Return the steps of probing the training env and, if it differs, the evaluation env."""
    if settings.resolve_for_purpose("train") == settings.resolve_for_purpose("eval"):
        return envs.train.probe_step_count
    return envs.train.probe_step_count + envs.eval.probe_step_count


def count_stored_steps(checkpoint: StateDict, run_directory: RunDirectory) -> int:
    """Return all steps of a stored run, including final episodes that followed its checkpoint."""
    known_steps = checkpoint["context"]["counters"]["env_steps"]
    known_steps += checkpoint["evaluator"]["eval_steps"]
    totals = [checkpoint.get("total_env_steps", known_steps)]
    for directory in (run_directory, *run_directory.list_archived_results()[-1:]):
        with suppress(CorruptFileError):
            summary = directory.read_summary()
            if summary and summary["iterations"] == checkpoint["context"]["counters"]["iteration"]:
                known_total = known_steps + summary.get("final_steps", 0)
                totals.append(summary.get("total_env_steps", known_total))
    return max(totals)
