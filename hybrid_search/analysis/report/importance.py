"""Estimates the importance of a sweep's hyperparameters with Optuna."""

import warnings
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from hybrid_search.analysis.report.sweep_view import SweepView

_MIN_TRIALS = 4
_MIN_VARYING_KEYS = 2
_MAX_NUMERIC_CATEGORIES = 8
_TOP_TRIAL_COUNT = 4
"""The number of best trials that PED-ANOVA compares with all, within the quantile limits."""
_MIN_TOP_QUANTILE = 0.25
_MAX_TOP_QUANTILE = 0.5


def _infer_distribution(values: set[Any]) -> BaseDistribution:
    """Treat many distinct numbers as a continuous range, and anything else as categories."""
    is_numeric = all(type(value) in (int, float) for value in values)
    if is_numeric and len(values) > _MAX_NUMERIC_CATEGORIES:
        return FloatDistribution(min(values), max(values), log=min(values) > 0)
    return CategoricalDistribution(sorted(values, key=str))


def compute_param_importances(sweep: SweepView) -> dict[str, float]:
    """Return the PED-ANOVA importance (Watanabe et al., 2023) of each swept key that varies.

    It measures how much a key's distribution among the best trials differs from that among all.

    Returns:
        Importances that sum to 1, highest first. The result is empty if there are too few complete
        trials or varying keys, or if all trials have the same score.
    """
    trials = sweep.complete_trials
    distributions = {}
    for key in sweep.swept_keys:
        values = {trial.params[key] for trial in trials}
        if len(values) > 1:
            distributions[key] = _infer_distribution(values)
    has_equal_scores = len({trial.mean_score for trial in trials}) <= 1
    if len(distributions) < _MIN_VARYING_KEYS or len(trials) < _MIN_TRIALS or has_equal_scores:
        return {}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction=sweep.objective.direction)  # type: ignore[arg-type]
    for trial in trials:
        params = {key: trial.params[key] for key in distributions}
        study.add_trial(
            optuna.trial.create_trial(
                params=params, distributions=distributions, value=trial.mean_score
            )
        )
    top_quantile = np.clip(_TOP_TRIAL_COUNT / len(trials), _MIN_TOP_QUANTILE, _MAX_TOP_QUANTILE)
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(
            target_quantile=float(top_quantile)
        )
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
