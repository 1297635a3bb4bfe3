"""The final evaluation of a run's last and best policies, and the files of its result."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.storage.files import FORMAT_VERSION, write_atomically
from hybrid_search.storage.policy_location import locate_policy
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.step_counts import count_steps

if TYPE_CHECKING:  # The runner imports this module before it knows whether it will train.
    import numpy as np

    from hybrid_search.rollouts.types import EpisodeResults
    from hybrid_search.settings.run import RunSettings
    from hybrid_search.storage.policy import Policy
    from hybrid_search.training.callbacks.base import TrainingState
    from hybrid_search.training.components import RunComponents
    from hybrid_search.training.curve import LearningCurve

logger = logging.getLogger(__name__)

_MIN_STANDARD_ERRORS = 2
# Without this threshold, any difference would be significant where all episodes are identical.
_MIN_RELATIVE_DIFFERENCE = 0.01


class _Candidate(NamedTuple):
    """A policy that may be better than the last, with the return that it showed earlier."""

    policy: Policy
    env_steps: int
    earlier_return: float


class _EvaluatedPolicy(NamedTuple):
    policy: Policy
    env_steps: int
    episodes: EpisodeResults


def format_run_title(settings: RunSettings) -> str:
    """Return the title of a run's progress bar and learning curve."""
    return f"{settings.algo.name} on {settings.env.id}, seed {settings.seed}"


def finalize_run(
    settings: RunSettings,
    components: RunComponents,
    state: TrainingState,
    curve: LearningCurve,
    run_directory: RunDirectory,
) -> dict[str, Any]:
    """Evaluate a stopped run on unseen seeds, and write its policies, curve and summary.

    Args:
        settings: The run's settings.
        components: The run's components, which this closes.
        state: The trainer's state after the last iteration.
        curve: The learning curve.
        run_directory: Where the run is stored.

    Returns:
        The content of `summary.json`.
    """
    last, best = _evaluate_policies(components, run_directory)
    components.close()
    summary = _build_summary(settings, components, state, last, best)
    # The process may have been killed between the last checkpoint and its policy file.
    last.policy.save(run_directory.policy_path)
    best.policy.save(run_directory.best_policy_path)
    image = curve.render_png(format_run_title(settings), state.env_steps, summary["final_return"])
    write_atomically(run_directory.curve_path, image)
    write_atomically(run_directory.summary_path, json.dumps(summary, indent=2) + "\n")
    return summary


def _evaluate_policies(
    components: RunComponents, run_directory: RunDirectory
) -> tuple[_EvaluatedPolicy, _EvaluatedPolicy]:
    """Evaluate the last policy and the candidates on the same seeds; return the last and best."""
    is_feasible = components.evaluator.is_feasible
    is_sequential = bool(components.provenance.nondeterminism_reason)

    def evaluate_policy(policy: Policy, env_steps: int) -> _EvaluatedPolicy:
        episodes = components.evaluator.evaluate_final(
            policy.policy_params, sequential=is_sequential
        )
        return _EvaluatedPolicy(policy, env_steps, episodes)

    last_policy = components.create_last_policy()
    components.context.close()
    last = evaluate_policy(last_policy, components.context.counters.env_steps)
    results = [last]
    for candidate in _get_best_candidates(components, run_directory):
        # The maximum of many evaluations is biased upwards, so a candidate that did not exceed the
        # last policy even then is not evaluated again.
        is_promising = candidate.earlier_return > last.episodes.returns.mean()
        is_needed = is_promising or not is_feasible(last.episodes)
        if is_needed and not any(
            candidate.policy.is_equivalent_to(result.policy) for result in results
        ):
            results.append(evaluate_policy(candidate.policy, candidate.env_steps))
    best = max(
        results, key=lambda result: (is_feasible(result.episodes), result.episodes.returns.mean())
    )
    if not is_feasible(best.episodes):
        logger.warning(
            "The saved best policy is infeasible: a callback's is_policy_feasible rejected every "
            "candidate on the final episodes."
        )
    return last, best


def _get_best_candidates(
    components: RunComponents, run_directory: RunDirectory
) -> Iterator[_Candidate]:
    """Yield the evaluator's best policy, and the best from before the run was last extended."""
    from hybrid_search.storage.policy import read_policy

    best = components.evaluator.best
    if best:
        yield _Candidate(components.create_best_policy(best), best.env_steps, best.mean_return)
    archived_results = run_directory.list_archived_results()
    if archived_results:
        with suppress(ConfigError, CorruptFileError):
            summary = archived_results[-1].read_summary() or {}
            policy = read_policy(locate_policy(archived_results[-1].path))
            policy.env = components.policy_env  # A file of an earlier release does not record it.
            yield _Candidate(policy, summary["best_env_steps"], summary["best_return"])


def _is_significantly_better(best_returns: np.ndarray, last_returns: np.ndarray) -> bool:
    """Return whether the mean paired difference exceeds both significance thresholds."""
    differences = best_returns - last_returns
    if len(differences) < 2:
        return False
    standard_error = differences.std(ddof=1) / math.sqrt(len(differences))
    threshold = max(
        _MIN_STANDARD_ERRORS * standard_error, _MIN_RELATIVE_DIFFERENCE * abs(last_returns.mean())
    )
    return bool(differences.mean() > threshold)


def _build_summary(
    settings: RunSettings,
    components: RunComponents,
    state: TrainingState,
    last: _EvaluatedPolicy,
    best: _EvaluatedPolicy,
) -> dict[str, Any]:
    from hybrid_search.envs.descriptor import FALLBACK_TIME_LIMIT
    from hybrid_search.envs.info import average_episode_infos

    envs = components.envs
    evaluator = components.evaluator
    provenance = components.provenance
    last_returns = last.episodes.returns
    best_returns = best.episodes.returns
    truncated_at = FALLBACK_TIME_LIMIT if envs.eval.is_endless else evaluator.executor.truncate_at
    return {
        "format_version": FORMAT_VERSION,
        "algo": settings.algo.name,
        "env": settings.env.id,
        "seed": settings.seed,
        "final_return": float(last_returns.mean()),
        "final_return_std": float(last_returns.std()),
        "final_episodes": len(last_returns),
        "info": average_episode_infos(last.episodes.episode_infos),
        "best_return": float(best_returns.mean()),
        "best_return_std": float(best_returns.std()),
        "best_env_steps": best.env_steps,
        "best_is_clearly_better": _is_significantly_better(best_returns, last_returns),
        "is_best_feasible": evaluator.is_feasible(best.episodes),
        "reward_threshold": envs.eval.reward_threshold,
        "episodes_cut_at": truncated_at,
        "iterations": state.iteration,
        **count_steps(components),
        "init_from": components.init_from,
        "train_seconds": state.seconds,
        "stop_reason": state.stop_reason,
        "repeatable": not provenance.nondeterminism_reason,
        "backend": envs.train.backend,
        "compiled": components.operators.is_compiled,
        "versions": provenance.versions,
        "stretches": provenance.version_history,
    }
