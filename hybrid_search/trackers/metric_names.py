"""The names of metrics in W&B and TensorBoard, which group charts by the text before a slash."""

from hybrid_search.storage.metrics_log import MetricsRow

STEP_METRIC = "env_steps"
"""The x axis of every chart. It belongs to no group."""

_EVAL_METRICS = ("untrained_return", "final_return")


def get_tracker_name(metric: str) -> str:
    """Return the name in a tracker of a metric in `metrics.jsonl`.

    `eval_return` becomes `eval/return`, `train_info/cost` becomes `train/info/cost`, and `entropy`
    becomes `train/entropy`. An algorithm's own metric that contains a slash keeps its name.
    """
    group, _, name = metric.partition("_")
    if group in ("train", "eval") and name:
        return f"{group}/{name}"
    if metric in _EVAL_METRICS or metric.startswith("final_info/"):
        return f"eval/{metric}"
    if metric == STEP_METRIC or "/" in metric:
        return metric
    return f"train/{metric}"


def rename_metrics(row: MetricsRow) -> MetricsRow:
    """Return a row of `metrics.jsonl` with the names that trackers show."""
    return {get_tracker_name(metric): value for metric, value in row.items()}
