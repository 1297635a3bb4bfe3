"""Chooses the logged metrics that the report plots when its user has named none."""

from collections.abc import Sequence

from hybrid_search._utils.info_keys import SUM_SUFFIX, select_main_info_keys
from hybrid_search.analysis.loading.logs import EVAL_INFO_PREFIX, RETURN_METRIC, TRAIN_INFO_PREFIX
from hybrid_search.analysis.objectives import INFO_PREFIX

_MAX_INFO_PLOTS = 8
_MAX_CUSTOM_PLOTS = 8
_DEFAULT_DIAGNOSTICS = ("train_return", "entropy", "explained_variance", "population_mean")
_BUILT_IN_METRICS = frozenset(
    {
        RETURN_METRIC,
        *_DEFAULT_DIAGNOSTICS,
        *("policy_loss", "value_loss", "approx_kl", "clip_fraction", "lr", "replay_weight"),
        *("q_value", "temperature", "is_elite_incumbent", "incumbent_return"),
        *("population_std", "population_min", "population_max"),
        *("es_step_norm", "es_lr", "es_sigma"),
        *("gamma", "clip", "entropy_coef", "stage", "rolled_back"),
    }
)
"""Any other metric, except the env's `info`, was logged by a user's callback or algorithm."""


def to_logged_name(name: str) -> str:
    """Convert `info.NAME`, a column of `load_results`, to the key of its curve."""
    if name.startswith(INFO_PREFIX):
        return EVAL_INFO_PREFIX + name.removeprefix(INFO_PREFIX)
    return name


def to_result_column(metric: str) -> str | None:
    """Return the column of `load_results` with a curve's value on the final episodes, if any."""
    if metric.startswith(EVAL_INFO_PREFIX):
        return INFO_PREFIX + metric.removeprefix(EVAL_INFO_PREFIX)
    return "final_return" if metric == RETURN_METRIC else None


def is_info_metric(metric: str) -> bool:
    """Return whether a logged metric comes from the env's `info`."""
    return metric.startswith((EVAL_INFO_PREFIX, TRAIN_INFO_PREFIX))


def select_default_metrics(logged_metrics: Sequence[str], compared_metric: str) -> list[str]:
    """Return the evaluations' `info` metrics, the user's own metrics, and a few diagnostics.

    Args:
        logged_metrics: All metrics of a task's runs.
        compared_metric: The value of `--metric`, which comes first if it has a curve.
    """
    info_metrics = select_main_info_keys(
        [metric for metric in logged_metrics if metric.startswith(EVAL_INFO_PREFIX)]
    )
    info_metrics.sort(key=lambda metric: not metric.endswith(SUM_SUFFIX))
    leading_metrics = [to_logged_name(compared_metric), f"{EVAL_INFO_PREFIX}is_success"]
    info_metrics = [
        metric
        for metric in dict.fromkeys(leading_metrics + info_metrics)
        if is_info_metric(metric) and metric in logged_metrics
    ]
    custom_metrics = [
        metric
        for metric in logged_metrics
        if not (metric in _BUILT_IN_METRICS or is_info_metric(metric))
    ]
    diagnostics = [metric for metric in _DEFAULT_DIAGNOSTICS if metric in logged_metrics]
    return info_metrics[:_MAX_INFO_PLOTS] + custom_metrics[:_MAX_CUSTOM_PLOTS] + diagnostics
