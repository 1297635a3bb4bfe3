"""Experiment trackers, which copy a run's metrics to W&B or TensorBoard while it trains.

Only this package imports `wandb` or `tensorboard`, and only if the settings select that tracker.
"""

import logging
from pathlib import Path
from typing import Any

from hybrid_search._utils.imports import import_extra
from hybrid_search.analysis.tables import Table
from hybrid_search.settings.run import TrackerSettings, WandbSettings
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.trackers.base import Tracker

logger = logging.getLogger(__name__)


def validate_tracker(settings: TrackerSettings) -> None:
    """Check, before any training, that the selected tracker can work.

    Raises:
        ConfigError: If an extra is not installed, W&B has no API key, or W&B rejects a name.
    """
    if isinstance(settings, WandbSettings):
        from hybrid_search.trackers.wandb import validate_wandb_settings

        validate_wandb_settings(settings)
    elif settings.name == "tensorboard":
        import_extra("tensorboard", "tensorboard", "tracker=tensorboard")


def create_tracker(
    settings: TrackerSettings, config: dict[str, Any], run_directory: RunDirectory
) -> Tracker:
    """Create the tracker for one run. It writes and sends nothing before `Tracker.start`.

    Args:
        settings: The `tracker` settings, with secrets resolved.
        config: The run's settings as they are stored in `config.yaml`, to be logged.
        run_directory: The run's directory.

    Raises:
        ConfigError: If `validate_tracker` fails.
    """
    validate_tracker(settings)
    if isinstance(settings, WandbSettings):
        from hybrid_search.trackers.wandb import WandbBackend

        return Tracker(WandbBackend(settings, config, run_directory))
    if settings.name == "tensorboard":
        from hybrid_search.trackers.tensorboard import TensorBoardBackend

        return Tracker(TensorBoardBackend(config, run_directory))
    return Tracker(None)


def log_sweep_results(settings: TrackerSettings, sweep_path: Path, rows: Table) -> None:
    """Send the rows of a sweep's `results.csv` to W&B, if it is the tracker. Errors only warn."""
    if isinstance(settings, WandbSettings):
        from hybrid_search.trackers.wandb import log_results_table

        try:
            log_results_table(settings, sweep_path, rows)
        except Exception as error:
            logger.warning(
                f"The results table could not be sent to W&B ({error}). It is in results.csv."
            )
