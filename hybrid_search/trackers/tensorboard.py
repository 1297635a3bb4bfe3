"""Logs a run as TensorBoard event files inside its run directory."""

from collections.abc import Sequence
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from hybrid_search.settings.base import flatten_dict, format_value
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.trackers.base import ExitStatus
from hybrid_search.trackers.metric_names import STEP_METRIC, rename_metrics


class TensorBoardBackend:
    """A `LoggerBackend` that writes scalars to `tensorboard/`, with `env_steps` as the step.

    Args:
        config: The run's settings as they are stored in `config.yaml`.
        run_directory: The run's directory.
    """

    def __init__(self, config: dict[str, Any], run_directory: RunDirectory) -> None:
        self._config = config
        self._log_path = run_directory.path / "tensorboard"

    def start(self, previous_rows: Sequence[MetricsRow]) -> None:
        """Discard all existing events, and write the hyperparameters and `previous_rows`."""
        # Existing events may extend past the checkpoint, or end before it.
        self._writer = SummaryWriter(
            str(self._log_path), purge_step=0, max_queue=1000, flush_secs=5
        )
        self._write_hyperparams()
        for row in previous_rows:
            self.log_metrics(row)

    def _write_hyperparams(self) -> None:
        hyperparams = {
            key: value if isinstance(value, int | float | str) else format_value(value)
            for key, value in flatten_dict(self._config).items()
        }
        # `SummaryWriter.add_hparams` would create a second run, which has none of the curves.
        file_writer: Any = self._writer.file_writer
        file_writer.add_summary(hparams_pb(hyperparams), global_step=0)

    def log_metrics(self, row: MetricsRow) -> None:
        """Write each metric of the row as a scalar."""
        for name, value in rename_metrics(row).items():
            if name != STEP_METRIC:
                self._writer.add_scalar(name, value, row[STEP_METRIC])

    def log_pause(self, rung: float, eval_return: float) -> None:
        """Do nothing, because the end of the curves already shows where a run was paused."""

    def log_summary(self, summary: dict[str, Any]) -> None:
        """Write the final return, and the mean of each numeric `info` entry."""
        row = {key: summary[key] for key in (STEP_METRIC, "final_return")}
        self.log_metrics(row | flatten_dict(summary["info"], "final_info/"))

    def close(self, exit_status: ExitStatus) -> None:
        """Flush and close the event file."""
        self._writer.close()
