"""The metrics that runs have logged over training, as arrays."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from hybrid_search.analysis.loading.runs import Run
from hybrid_search.storage.run_directory import RunDirectory

COUNTER_COLUMNS = ("iteration", "env_steps", "seconds")
RETURN_METRIC = "eval_return"
EVAL_INFO_PREFIX = "eval_info/"
TRAIN_INFO_PREFIX = "train_info/"

_NON_CURVE_KEYS = frozenset({*COUNTER_COLUMNS, "untrained_return"})


class MetricLogs:
    """The `metrics.jsonl` of several runs. Each file is parsed once, when it is first needed.

    Args:
        runs: The runs. The methods identify a run by its `path` column in `load_results`.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = {str(run.path): run for run in runs}
        self._tables: dict[str, pd.DataFrame] = {}

    def _read_table(self, path: str) -> pd.DataFrame:
        """Return a row for each iteration, with NaN for the metrics that it did not log."""
        if path not in self._tables:
            rows = RunDirectory(Path(path)).read_metrics()
            self._tables[path] = pd.DataFrame(rows).select_dtypes(["number", "bool"]).astype(float)
        return self._tables[path]

    def list_metrics(self, paths: Iterable[str]) -> list[str]:
        """Return the metrics that any of these runs has logged, in order of first occurrence."""
        keys = dict.fromkeys(str(key) for path in paths for key in self._read_table(path))
        return [key for key in keys if key not in _NON_CURVE_KEYS]

    def read_curve(self, path: str, metric: str) -> np.ndarray:
        """Return a `[points, 4]` array whose columns are `COUNTER_COLUMNS` and the metric."""
        if metric == RETURN_METRIC:
            run = self._runs[path]
            curve = np.stack([run.iterations, run.env_steps, run.seconds, run.eval_returns], axis=1)
            if run.untrained_return is None:
                return curve
            return np.vstack([[0, 0, 0, run.untrained_return], curve])
        table = self._read_table(path)
        keys = [*COUNTER_COLUMNS, metric]
        if metric not in table:
            return np.zeros((0, len(keys)))
        curve = table[keys].to_numpy()
        return curve[~np.isnan(curve[:, -1])]
