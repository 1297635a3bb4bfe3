"""The Gaussian process with which the sampler `noisy_gp` predicts a trial's score on new seeds.

A trial is described by its `offsets` from the default settings, which the prior expects to be good.
Scores are standardized, so the constants below are in standard deviations of the observed scores,
or in their squares. They were chosen on the design tasks of `experiments/replay.py`.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from hybrid_search.analysis.statistics.gaussian_process import GaussianBelief
from hybrid_search.analysis.trial_record import TrialRecord

MAX_MODELED_RUNS = 400
"""A fit takes cubic time in the number of runs, so larger sweeps model only their best trials."""

_DEFAULTS_BONUS = 0.3
"""By how much the defaults are expected to beat their immediate neighbours."""
_DISTANCE_PENALTY = 0.5
"""By how much a trial is expected to fall short, per unit of squared distance from the defaults."""
_DISTANCE_PENALTY_VARIANCE = 0.3
_TREND_SLOPES = {
    "algo.horizon": -1.5,
    "algo.gamma": -0.6,
    "algo.epochs": 0.4,
    "algo.entropy_coef": 0.4,
}
"""The larger slopes of `experiments.replay --trend`. They describe PPO in short runs."""
_TREND_WEIGHT = 0.75
_TREND_WEIGHT_VARIANCE = 0.3
"""The trend's weight is uncertain, so that a few runs can reverse it on a task that it misfits."""
_LEVEL_VARIANCE = 10.0
_SLOPE_VARIANCE = 1.0
_LOCAL_VARIANCE = 0.5
_LENGTH_SCALE = 0.5
_TRIAL_VARIANCE = 0.2
"""The variance that no other trial predicts. With it, a trial's own runs prevail in the end."""
_SEED_VARIANCE = 0.1
"""The variance that the runs of one seed share, since they have the same final episodes."""
_NOISE_VARIANCES = (0.15, 0.5, 1.5)
_RISK_AVERSION = 0.5
"""The standard deviations of its lead over the defaults that the ranking deducts from a trial."""

_FAILURE_SEED = -1
_DEFAULTS = TrialRecord(number=-1, state="paused", offsets={})


def select_modeled_trials(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Return the defaults and the best of `trials`, in order, up to `MAX_MODELED_RUNS` runs."""

    def get_sort_key(trial: TrialRecord) -> tuple[bool, bool, float, float]:
        mean_score = fmean(trial.scores.values() or [0])
        violation = trial.feasibility.total_violation
        return not trial.is_default, not trial.scores, violation, -mean_score

    selected_numbers = set()
    run_count = 0
    for trial in sorted(trials, key=get_sort_key):
        if run_count >= MAX_MODELED_RUNS:
            break
        selected_numbers.add(trial.number)
        run_count += max(1, len(trial.scores))
    return [trial for trial in trials if trial.number in selected_numbers]


def fit_score_model(trials: Sequence[TrialRecord], secondary_weight: float = 0.0) -> GaussianBelief:
    """Return the posterior over the standardized scores of `trials`.

    A run that violates a constraint counts as worse than all that do not, and a trial that failed
    or was excluded counts as having a run that is as bad as the worst.

    Args:
        trials: The trials with results, and any others to predict.
        secondary_weight: The weight of the second objective, from 0 to 1.
    """
    runs = [(index, seed) for index, trial in enumerate(trials) for seed in trial.scores]
    targets = _compute_targets([(trials[index], seed) for index, seed in runs], secondary_weight)
    failures = [
        (index, _FAILURE_SEED)
        for index, trial in enumerate(trials)
        if trial.state in ("failed", "excluded")
    ]
    targets = np.append(targets, [targets.min(initial=-1)] * len(failures))
    indices, seeds = np.array(runs + failures, int).reshape(-1, 2).T
    return _create_prior(trials).condition_on(
        indices,
        targets,
        shared_noise=_SEED_VARIANCE * np.equal.outer(seeds, seeds),
        noise_variances=_NOISE_VARIANCES,
    )


def predict_scores(trials: Sequence[TrialRecord]) -> dict[int, float]:
    """Return, by number, a cautious estimate of each modeled trial's lead over the defaults.

    It is the posterior mean of that lead, less a fraction of its standard deviation. Unlike an
    observed score, it is not inflated by one outlier.
    """
    if not trials:
        return {}
    trials = select_modeled_trials(sorted(trials, key=lambda trial: trial.number))
    posterior = fit_score_model([*trials, _DEFAULTS])
    leads = posterior.mean - posterior.mean[-1]
    scores = leads - _RISK_AVERSION * posterior.compute_difference_stds(-1)
    return {trial.number: float(score) for trial, score in zip(trials, scores[:-1], strict=True)}


def _create_prior(trials: Sequence[TrialRecord]) -> GaussianBelief:
    """Return the prior: a peak at the defaults, a learned trend, and linear and local variation."""
    all_offsets = [trial.offsets or {} for trial in trials]
    names = sorted(set().union(*all_offsets))
    points = np.array([[offsets.get(name, 0.0) for name in names] for offsets in all_offsets])
    products = points @ points.T
    squared_norms = products.diagonal()
    squared_distances = np.add.outer(squared_norms, squared_norms) - 2 * products
    trends = points @ np.array([_TREND_SLOPES.get(name, 0.0) for name in names])
    covariance = (
        _LEVEL_VARIANCE
        + _TREND_WEIGHT_VARIANCE * np.outer(trends, trends)
        + _SLOPE_VARIANCE * products
        + _DISTANCE_PENALTY_VARIANCE * np.outer(squared_norms, squared_norms)
        + _LOCAL_VARIANCE * np.exp(-squared_distances / (2 * _LENGTH_SCALE**2))
        + _TRIAL_VARIANCE * np.isclose(squared_distances, 0)
    )
    mean = _DEFAULTS_BONUS * (squared_norms == 0) - _DISTANCE_PENALTY * squared_norms
    return GaussianBelief(mean=mean + _TREND_WEIGHT * trends, covariance=covariance)


def _compute_targets(
    runs: Sequence[tuple[TrialRecord, int]], secondary_weight: float
) -> np.ndarray:
    """Return the value that the model fits for each pair of a trial and a seed, `[runs]`."""
    if not runs:
        return np.zeros(0)
    targets = _compute_z_scores(np.array([trial.scores[seed] for trial, seed in runs]))
    if secondary_weight:
        secondary_scores = np.array([trial.secondary_scores[seed] for trial, seed in runs])
        targets += secondary_weight * (_compute_z_scores(secondary_scores) - targets)
    violations = np.array([trial.get_violation(seed) for trial, seed in runs])
    is_feasible = violations == 0
    if is_feasible.all():
        return targets
    penalties = _compute_z_scores(violations)
    penalties -= penalties.min()
    worst_feasible_target = min(targets[is_feasible], default=0.0)
    return _compute_z_scores(np.where(is_feasible, targets, worst_feasible_target - penalties))


def _compute_z_scores(values: np.ndarray) -> np.ndarray:
    """Average the z-scores of the values and of their ranks.

    With the values alone, one diverged run would flatten the differences between all others. With
    the ranks alone, a rare catastrophe would count no more than a narrow loss.
    """
    sorted_values = np.sort(values)
    if sorted_values[0] == sorted_values[-1]:
        return np.zeros(len(values))
    ranks = sorted_values.searchsorted(values) + sorted_values.searchsorted(values, "right")
    return ((values - values.mean()) / values.std() + (ranks - ranks.mean()) / ranks.std()) / 2
