"""Logs runs and sweeps to Weights & Biases."""

import hashlib
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import wandb
from pydantic import ValidationError
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from hybrid_search._utils.imports import import_extra
from hybrid_search.analysis.loading.discovery import find_run_directories
from hybrid_search.analysis.loading.runs import get_configuration
from hybrid_search.analysis.tables import Table, get_columns
from hybrid_search.errors import ConfigError, HybridSearchError, StorageError
from hybrid_search.settings.base import flatten_dict
from hybrid_search.settings.run import WandbSettings
from hybrid_search.storage.files import write_atomically
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.trackers.base import ExitStatus
from hybrid_search.trackers.connectivity import is_reachable
from hybrid_search.trackers.metric_names import STEP_METRIC, rename_metrics
from hybrid_search.trackers.rate_limit import limit_row_count

logger = logging.getLogger(__name__)

DEFAULT_PROJECT = "hybrid-search"
WANDB_ERRORS = (wandb.Error, WandbApiFailedError)

# Only the run directory is logged: nothing about the machine, its user or the code.
_PRIVACY_SETTINGS: dict[str, Any] = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "disable_git": True,
    "disable_code": True,
    "console": "off",
    "x_save_requirements": False,
    "quiet": True,
    "host": "hidden",
}
_FINISH_TIMEOUT_SECONDS = 120
"""W&B would otherwise wait indefinitely in an outage. Unsent data remains for `wandb sync`."""
_INIT_TIMEOUT_SECONDS = 30
_RUN_ID_BYTES = 6
_GROUP_HASH_LENGTH = 6
_MAX_GROUP_PART_LENGTH = 40
_GROUP_NAME_SETTINGS = {"sigma2": "algo.sigma2", "lr": "optimizer.lr"}


def load_user_settings() -> wandb.Settings:
    """Return the user's W&B configuration, from its settings files and `WANDB_*` variables."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def is_online() -> bool:
    """Return whether W&B is configured to contact its service."""
    return load_user_settings().mode not in ("offline", "dryrun", "disabled")


def check_api_key() -> None:
    """Raise `ConfigError` unless W&B has a well-formed API key. The service is not contacted."""
    try:
        has_key = wandb.login(prompt=False, verify=False)
    except WANDB_ERRORS as error:
        raise ConfigError(f"W&B rejects the configured API key: {error}") from None
    # While the user has a W&B run of their own open, `login` always returns False.
    if not has_key and wandb.run is None:
        raise ConfigError(
            "W&B has no API key. Run `wandb login` or set WANDB_API_KEY; "
            "WANDB_MODE=offline logs on this machine without one."
        )


def validate_names(project: str | None, tags: Sequence[str] = ()) -> None:
    """Raise `ConfigError` if W&B would reject the project, a tag, or the user's configuration."""
    try:
        load_user_settings()
        wandb.Settings(project=project, run_tags=tuple(tags))
    except ValidationError as error:
        raise ConfigError(f"W&B rejects a setting: {error.errors()[0]['msg']}") from None
    except wandb.Error as error:
        raise ConfigError(f"W&B rejects a setting: {error}") from None


def validate_wandb_settings(settings: WandbSettings) -> None:
    """Raise `ConfigError` if a name is invalid, or a required API key or extra is missing."""
    validate_names(settings.project, settings.tags)
    if is_online():
        check_api_key()
    if settings.video:
        import_extra("imageio_ffmpeg", "video", "tracker.video=true")


def _check_service_is_reachable() -> None:
    """Raise W&B's `CommError` if its service does not answer, without its client's retries."""
    user_settings = load_user_settings()
    proxies = {"http": user_settings.http_proxy, "https": user_settings.https_proxy}
    configured_proxies = {scheme: proxy for scheme, proxy in proxies.items() if proxy}
    if not is_reachable(user_settings.base_url, configured_proxies):
        raise wandb.errors.CommError("the service does not answer")


def _open_run(
    settings: WandbSettings,
    directory: RunDirectory,
    name: str,
    *,
    allow_offline_fallback: bool = True,
    **init_kwargs: Any,
) -> wandb.Run:
    """Start or resume the directory's W&B run.

    Args:
        settings: The `tracker` settings.
        directory: The directory that stores the run's id.
        name: The run's name.
        allow_offline_fallback: Whether to log offline if the service cannot start the run.
        **init_kwargs: More arguments of `wandb.init`.
    """
    try:
        if is_online():
            _check_service_is_reachable()
        return _init_run_with_valid_id(settings, directory, name, **init_kwargs)
    except (wandb.errors.CommError, WandbApiFailedError, TimeoutError) as error:
        if not (allow_offline_fallback and is_online()):
            raise
        logger.warning(
            f"W&B could not start the run ({error}), so it is logged offline. Send it later with "
            f"`hybrid-search upload {directory.path}` or `wandb sync`."
        )
    return _init_run(settings, directory, name, mode="offline", **init_kwargs)


def _init_run_with_valid_id(
    settings: WandbSettings, directory: RunDirectory, name: str, **init_kwargs: Any
) -> wandb.Run:
    """Call `_init_run`, and again with a new id if the run was deleted."""
    try:
        return _init_run(settings, directory, name, **init_kwargs)
    except WANDB_ERRORS as error:
        # The service never accepts the id of a deleted run again.
        if "deleted" not in str(error):
            raise
    directory.wandb_id_path.unlink()
    return _init_run(settings, directory, name, **init_kwargs)


def _init_run(
    settings: WandbSettings, directory: RunDirectory, name: str, **init_kwargs: Any
) -> wandb.Run:
    """Call `wandb.init` with the id in `wandb-id.txt`, which is created if it is missing."""
    if not directory.wandb_id_path.exists():
        write_atomically(directory.wandb_id_path, secrets.token_hex(_RUN_ID_BYTES) + "\n")
    user_settings = load_user_settings()
    # Offline, there is no state to resume from.
    can_resume = is_online() and init_kwargs.get("mode") != "offline"
    has_init_timeout = "init_timeout" in user_settings.model_fields_set
    init_timeout = user_settings.init_timeout if has_init_timeout else _INIT_TIMEOUT_SECONDS
    return wandb.init(
        id=directory.wandb_id_path.read_text().strip(),
        name=user_settings.run_name or name,
        project=settings.project or user_settings.project or DEFAULT_PROJECT,
        entity=settings.entity,
        tags=[*(user_settings.run_tags or ()), *settings.tags],
        dir=os.environ.get("WANDB_DIR", directory.path),
        resume="allow" if can_resume else None,
        reinit="create_new",
        settings=wandb.Settings(
            **_PRIVACY_SETTINGS, init_timeout=init_timeout, finish_timeout=_FINISH_TIMEOUT_SECONDS
        ),
        **init_kwargs,
    )


def get_group_name(config: dict[str, Any]) -> str:
    """Return a readable W&B group name, which is equal for runs that differ only in their seed."""
    configuration = get_configuration(flatten_dict(config))
    algorithm = config["algo"]["name"][:_MAX_GROUP_PART_LENGTH]
    env_id = config["env"]["id"][-_MAX_GROUP_PART_LENGTH:]
    hyperparams = [
        f"{name}={float(configuration[key]):.3g}"
        for name, key in _GROUP_NAME_SETTINGS.items()
        if key in configuration
    ]
    digest = hashlib.sha256(repr(configuration).encode()).hexdigest()[:_GROUP_HASH_LENGTH]
    return " ".join([algorithm, env_id, *hyperparams, digest])


class WandbBackend:
    """A `LoggerBackend` that logs one run directory as one W&B run.

    Args:
        settings: The `tracker` settings.
        config: The run's settings as they are stored in `config.yaml`.
        run_directory: The run's directory.
        allow_offline_fallback: Whether to log offline if the service cannot start the run.
    """

    def __init__(
        self,
        settings: WandbSettings,
        config: dict[str, Any],
        run_directory: RunDirectory,
        *,
        allow_offline_fallback: bool = True,
    ) -> None:
        self._allow_offline_fallback = allow_offline_fallback
        self._settings = settings
        self._config = config
        self._directory = run_directory

    def start(self, previous_rows: Sequence[MetricsRow]) -> None:
        """Start or resume the W&B run, and send those of `previous_rows` that it lacks."""
        group = get_group_name(self._config)
        self._run = _open_run(
            self._settings,
            self._directory,
            name=f"{group} seed={self._config['seed']}",
            group=load_user_settings().run_group or group,
            job_type="train",
            allow_offline_fallback=self._allow_offline_fallback,
        )
        # Values can change, because a run may be resumed with a larger budget.
        self._run.config.update(self._config, allow_val_change=True)
        self._run.define_metric("*", step_metric=STEP_METRIC)
        # The service keeps rows logged after the checkpoint. They remain valid, as resume is exact.
        self._first_unsent_iteration = self._run.step
        for row in previous_rows:
            self.log_metrics(row)

    def log_metrics(self, row: MetricsRow) -> None:
        """Send the row, with its iteration as W&B's step."""
        if row["iteration"] >= self._first_unsent_iteration:
            self._run.log(rename_metrics(row), step=row["iteration"], commit=True)

    def log_pause(self, rung: float, eval_return: float) -> None:
        """Set `rung` and `rung_return` in the W&B run's summary."""
        self._run.summary.update({"rung": rung, "rung_return": eval_return})

    def log_summary(self, summary: dict[str, Any]) -> None:
        """Send the summary, the policy artifact and, if it is enabled, a video."""
        self._run.summary.update(summary)
        self._log_policy_artifact()
        if self._settings.video:
            from hybrid_search.analysis.video import record_video

            video_path = self._directory.video_path
            record_video(self._directory, video_path)
            self._run.summary["video"] = wandb.Video(str(video_path), format="mp4")

    def _log_policy_artifact(self) -> None:
        directory = self._directory
        artifact = wandb.Artifact(f"policy-{self._run.id}", type="model")
        # W&B would stage its copies in the home directory, which another machine may not share.
        staging_path = Path(self._run.dir, "policy")
        for path in (directory.policy_path, directory.best_policy_path, directory.config_path):
            if path.exists():
                staged_path = staging_path / path.name
                write_atomically(staged_path, path.read_bytes())
                artifact.add_file(str(staged_path), skip_cache=True, policy="immutable")
                if self._run.offline:
                    # An artifact records absolute paths. `wandb sync` finds the run's own files
                    # even after the directory has been moved.
                    self._run.save(staged_path, base_path=self._run.dir, policy="end")
        self._run.log_artifact(artifact)

    def close(self, exit_status: ExitStatus) -> None:
        """Finish the W&B run. An interrupted run is marked as pre-empted."""
        if exit_status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if exit_status == "finished" else 1)


def log_results_table(settings: WandbSettings, sweep_path: Path, rows: Table) -> None:
    """Send the rows of a sweep's `results.csv` as a table, in a W&B run of job type `sweep`."""
    columns: list[Any] = get_columns(rows)
    data = [[row.get(column) for column in columns] for row in rows]
    name = f"sweep {sweep_path.absolute().name}"
    with _open_run(settings, RunDirectory(sweep_path), name, job_type="sweep") as run:
        run.log({"results": wandb.Table(columns=columns, data=data, allow_mixed_types=True)})


class UploadResult(NamedTuple):
    """A run directory, and a phrase that says whether it was sent."""

    path: Path
    outcome: str


def _upload_run(settings: WandbSettings, directory: RunDirectory) -> str:
    """Send a finished run with its rows, and return the outcome."""
    summary = directory.read_summary()
    if not summary:
        return "skipped, as it is unfinished"
    backend = WandbBackend(
        settings, directory.read_config(), directory, allow_offline_fallback=False
    )
    backend.start(limit_row_count(directory.read_metrics()))
    backend.log_summary(summary)
    backend.close("finished")
    return "sent"


def upload_runs(roots: Iterable[Path], tracker_options: dict[str, Any]) -> Iterator[UploadResult]:
    """Send all finished runs under the roots to W&B, continuing after a run that fails.

    Args:
        roots: Run directories, or directories that contain them at any depth.
        tracker_options: The fields of `WandbSettings` other than `name`.

    Yields:
        The result for each run, as soon as it is known.

    Raises:
        ConfigError: If the options are invalid, or a root contains no runs.
        HybridSearchError: At the end, if any run could not be sent.
    """
    settings = WandbSettings(name="wandb", **tracker_options)
    run_paths = find_run_directories(roots)
    validate_wandb_settings(settings)
    failure_count = 0
    for path in run_paths:
        try:
            outcome = _upload_run(settings, RunDirectory(path))
        except (*WANDB_ERRORS, ConfigError, StorageError) as error:
            failure_count += 1
            outcome = f"not sent ({error})"
        yield UploadResult(path, outcome)
    if failure_count:
        raise HybridSearchError(f"{failure_count} of {len(run_paths)} runs were not sent.")
