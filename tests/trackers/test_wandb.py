"""The W&B tracker and dashboard, with the real client offline, read back from its files."""

import json
import re
import shutil
import socket
import struct
import time
from pathlib import Path

import pytest
import wandb
from helpers import (
    QUICK_OVERRIDES,
    compose_settings,
    get_small_overrides,
    read_run_output,
    run_command,
    train_quickly,
)
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from hybrid_search import cli, load_policy
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.settings.base import flatten_dict
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.trackers.dashboard import build_workspace, create_dashboard
from hybrid_search.trackers.metric_names import rename_metrics
from hybrid_search.trackers.wandb import WandbBackend
from hybrid_search.training.options import RunOptions
from hybrid_search.training.runner import run_training
from hybrid_search.training.stopping import PauseCondition

SHORT_RUN_OVERRIDES = [
    *get_small_overrides("es_ppo"),
    "env.max_episode_steps=10",
    "stop.max_iterations=3",
]

# A .wandb file is a LevelDB log: a file header, followed by record fragments in fixed-size blocks.
FILE_HEADER_SIZE = 7
BLOCK_SIZE = 32768
FRAGMENT_HEADER = struct.Struct("<IHB")  # The checksum, the length and the fragment type.
FULL_FRAGMENT = 1
LAST_FRAGMENT = 4


@pytest.fixture(autouse=True)
def isolate_wandb_directories(tmp_path, monkeypatch):
    for name in ("CACHE", "DATA", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    yield
    wandb.teardown()


def iter_records(path):
    data = path.read_bytes()
    offset = FILE_HEADER_SIZE
    payload = b""
    while offset + FRAGMENT_HEADER.size <= len(data):
        bytes_left_in_block = BLOCK_SIZE - offset % BLOCK_SIZE
        if bytes_left_in_block < FRAGMENT_HEADER.size:
            offset += bytes_left_in_block
            continue
        _, length, fragment_type = FRAGMENT_HEADER.unpack_from(data, offset)
        offset += FRAGMENT_HEADER.size
        payload += data[offset : offset + length]
        offset += length
        if fragment_type in (FULL_FRAGMENT, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""


def decode_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    """The contents of one .wandb file. `history` omits W&B's own keys."""

    def __init__(self, path):
        self.history = []
        self.config = {}
        self.summary = {}
        self.artifacts = []
        self.file_names = []
        self.metric_definitions = []
        self.record_types = set()
        for record in iter_records(path):
            self._add_record(record)

    def _add_record(self, record):
        record_type = record.WhichOneof("record_type")
        self.record_types.add(record_type)
        match record_type:
            case "run":
                self.metadata = record.run
            case "history":
                row = decode_items(record.history.item)
                self.history.append({key: row[key] for key in row if not key.startswith("_")})
            case "artifact":
                self.artifacts.append(record.artifact)
            case "files":
                self.file_names += [file.path for file in record.files.files]
            case "metric":
                self.metric_definitions.append(record.metric)
            case "config":
                self.config |= decode_items(record.config.update)
            case "summary":
                self.summary |= decode_items(record.summary.update)


def read_offline_runs(directory):
    paths = Path(directory).glob("wandb/offline-run-*/*.wandb")
    return [OfflineRun(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime)]


def train_short_run(*overrides, run_dir=None):
    return train_quickly("es_ppo", "cartpole", *SHORT_RUN_OVERRIDES, *overrides, run_dir=run_dir)


def test_run_is_logged_with_history_config_summary_and_artifact(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "from-env")
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    result = train_short_run(
        "tracker=wandb", "tracker.entity=lab", "tracker.tags=[c]", "tracker.video=true", "seed=7"
    )
    (run,) = read_offline_runs(result.folder)
    assert run.history == list(map(rename_metrics, result.metrics))
    assert run.metadata.project == "from-env"
    assert run.metadata.entity == "lab"
    assert sorted(run.metadata.tags) == ["a", "b", "c"]
    assert run.metadata.run_group.startswith("es_ppo CartPole-v0 sigma2=0.1 lr=0.0001 ")
    assert run.metadata.display_name == f"{run.metadata.run_group} seed=7"
    assert run.config["algo"]["sigma2"] == 0.1
    assert run.config["optimizer"]["lr"] == 1e-4
    (definition,) = run.metric_definitions
    assert (definition.glob_name, definition.step_metric) == ("*", "env_steps")
    assert run.summary["final_return"] == result.summary["final_return"]
    assert run.summary["video"]["_type"] == "video-file"

    artifact_entries = run.artifacts[0].manifest.contents
    file_names = {entry.path for entry in artifact_entries}
    assert file_names == {"policy.safetensors", "best.safetensors", "config.yaml"}
    for entry in artifact_entries:
        assert Path(entry.local_path).is_file()
        assert Path(entry.local_path).is_relative_to(result.folder)
    assert run.metadata.host != socket.gethostname()
    assert not run.record_types & {"stats", "output_raw"}


def test_dashboard_references_only_logged_keys():
    (run,) = read_offline_runs(train_short_run("tracker=wandb").folder)
    workspace = build_workspace("project", "entity")
    panels = [panel for section in workspace.sections for panel in section.panels]
    line_plots = [panel for panel in panels if type(panel).__name__ == "LinePlot"]
    history_keys = {key for plot in line_plots for key in (plot.x, *plot.y)}
    assert len(history_keys) > 10
    assert history_keys <= set(run.history[-1])

    references = [column.metric for panel in panels for column in getattr(panel, "columns", ())]
    references += [metric for panel in panels for metric in getattr(panel, "metrics", ())]
    references += workspace.runset_settings.groupby
    referenced_names = {reference.name for reference in references}
    assert {"algo.sigma2", "optimizer.lr", "algo.name"} <= referenced_names
    for reference in references:
        is_config = type(reference).__name__ == "Config"
        assert reference.name in (flatten_dict(run.config) if is_config else run.summary)
    assert "config:algo.value.sigma2" in workspace._to_model().model_dump_json()


def test_dashboard_references_rung_and_info_metrics_of_paused_run():
    settings = compose_settings(
        "algo=ppo",
        "env=gym",
        "env.id=rich_envs:MaskedChoice-v0",
        *get_small_overrides("ppo"),
        *QUICK_OVERRIDES,
        "tracker=wandb",
        "stop.max_iterations=4",
    )
    run_training(settings, RunDirectory("run"), RunOptions(pause=PauseCondition(0.5)))
    (run,) = read_offline_runs("run")
    assert run.summary["rung"] == 0.5
    assert run.summary["rung_return"] == run.history[-1]["eval/return"]

    sections = build_workspace("project", "entity").sections
    panels_by_section = {section.name: section.panels for section in sections}
    rung_panel = panels_by_section["Rungs"][0]
    assert {rung_panel.x.name, rung_panel.y.name} <= run.summary.keys()
    for panel in panels_by_section["Episode info"]:
        assert any(re.match(panel.metric_regex, key) for row in run.history for key in row)


def test_resumed_run_keeps_id_and_full_history():
    train_short_run("tracker=wandb", "stop.max_iterations=2", run_dir="run")
    result = train_short_run("tracker=wandb", "stop.max_iterations=5", run_dir="run")
    runs = read_offline_runs("run")
    assert {run.metadata.run_id for run in runs} == {Path("run/wandb-id.txt").read_text().strip()}
    assert runs[-1].history == list(map(rename_metrics, result.metrics))
    assert runs[-1].config["stop"]["max_iterations"] == 5


@pytest.mark.slow
def test_sweep_logs_runs_grouped_by_configuration_and_results_table():
    arguments = ["-m", "algo=es", "algo.population=4,6", "seed=0,1", "stop.max_iterations=2"]
    arguments += ["eval.final_episodes=1", "tracker=wandb", "hydra.sweep.dir=sweep"]
    process = run_command(*arguments)
    assert process.returncode == 0, process.stderr
    run_paths = sorted(Path("sweep").glob("trial-*/seed-*"))
    runs = [run for path in run_paths for run in read_offline_runs(path)]
    groups = [run.metadata.run_group for run in runs]
    assert len({run.metadata.run_id for run in runs}) == 4
    assert groups[0] == groups[1] != groups[2] == groups[3]

    (table_path,) = Path("sweep").glob("wandb/offline-run-*/files/media/table/results*.json")
    table = json.loads(table_path.read_text())
    column_index = table["columns"].index("algo.population")
    assert {row[column_index] for row in table["data"]} == {4, 6}


def test_tracking_is_off_by_default_and_upload_sends_finished_runs(capsys):
    result = train_short_run(run_dir="runs/finished")
    train_quickly("es", "cartpole", "stop.max_iterations=1", run_dir="runs/unfinished")
    Path("runs/unfinished/summary.json").unlink()
    assert not list(Path().rglob("wandb*"))
    cli.main(["upload", "runs", "--project", "later"])
    (run,) = read_offline_runs("runs/finished")
    assert run.metadata.project == "later"
    assert run.history == list(map(rename_metrics, result.metrics))
    assert "unfinished: runs/unfinished" in capsys.readouterr().out
    assert not read_offline_runs("runs/unfinished")


def test_moved_offline_run_keeps_its_policy_files_and_upload_restores_the_artifact():
    train_short_run("tracker=wandb", run_dir="cluster/run")
    wandb.teardown()
    shutil.move("cluster", "laptop")
    (run,) = read_offline_runs("laptop/run")
    (files_path,) = Path("laptop/run").glob("wandb/offline-run-*/files")
    assert "policy/policy.safetensors" in run.file_names
    assert all((files_path / name).is_file() for name in run.file_names)
    load_policy(files_path / "policy")

    cli.main(["upload", "laptop"])
    uploaded_run = read_offline_runs("laptop/run")[-1]
    assert uploaded_run.metadata.run_id == run.metadata.run_id
    entries = uploaded_run.artifacts[-1].manifest.contents
    assert [Path(entry.local_path).is_file() for entry in entries] == [True] * 3


@pytest.mark.parametrize("is_reachable", [False, True])
def test_run_falls_back_to_offline_and_keeps_everything(is_reachable, monkeypatch, caplog):
    original_init = wandb.init
    online_timeouts = []

    def time_out_unless_offline(**options):
        if options.get("mode") == "offline":
            return original_init(**options)
        online_timeouts.append(options["settings"].init_timeout)
        raise wandb.errors.CommError("Run initialization has timed out")

    monkeypatch.setattr(wandb, "init", time_out_unless_offline)
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr("hybrid_search.trackers.wandb.is_online", lambda: True)
    monkeypatch.setattr("hybrid_search.trackers.wandb.is_reachable", lambda *_: is_reachable)
    result = train_short_run("tracker=wandb", run_dir="run")
    (run,) = read_offline_runs("run")
    assert online_timeouts == ([30] if is_reachable else [])
    assert run.history == list(map(rename_metrics, result.metrics))
    assert run.summary["final_return"] == result.summary["final_return"]
    assert run.artifacts
    assert "logged offline" in caplog.text

    with pytest.raises(SystemExit, match="1"):
        cli.main(["upload", "run"])
    assert len(read_offline_runs("run")) == 1


def test_missing_api_key_raises_before_training(monkeypatch):
    monkeypatch.setattr("hybrid_search.trackers.wandb.is_online", lambda: True)
    monkeypatch.setattr(wandb, "login", lambda **_: False)
    with pytest.raises(ConfigError, match=r"wandb login.*WANDB_MODE=offline"):
        train_quickly("es", "cartpole", "tracker=wandb", run_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("method_name", ["start", "log_metrics", "log_summary"])
def test_backend_error_warns_once_and_does_not_affect_run(method_name, monkeypatch, caplog):
    def raise_connection_error(*_):
        raise ConnectionError("service unavailable")

    monkeypatch.setattr(WandbBackend, method_name, raise_connection_error)
    tracked_result = train_short_run("tracker=wandb")
    untracked_result = train_short_run("tracker=none")
    assert read_run_output(tracked_result.folder) == read_run_output(untracked_result.folder)
    assert caplog.text.count("service unavailable") == 1


def test_rows_are_rate_limited_and_logging_time_is_not_training_time(monkeypatch):
    delay_seconds = 0.01
    original_log_metrics = WandbBackend.log_metrics

    def log_metrics_slowly(backend, row):
        time.sleep(delay_seconds)
        original_log_metrics(backend, row)

    monkeypatch.setattr(WandbBackend, "log_metrics", log_metrics_slowly)
    start_time = time.perf_counter()
    result = train_quickly(
        "es", "cartpole", "stop.target_return=null", "stop.max_iterations=1000", "tracker=wandb"
    )
    elapsed_seconds = time.perf_counter() - start_time
    (run,) = read_offline_runs(result.folder)
    sent_iterations = [row["train/iteration"] for row in run.history]
    assert sent_iterations[:50] == list(range(1, 51))
    assert sent_iterations[-1] == 1000
    assert len(sent_iterations) < 400
    logging_seconds = delay_seconds * len(sent_iterations)
    assert result.summary["train_seconds"] < elapsed_seconds - logging_seconds


@pytest.mark.parametrize("override", ["tracker.project=a/b", f"tracker.tags=[{'x' * 65}]"])
def test_invalid_name_raises_before_training(override):
    with pytest.raises(ConfigError, match="W&B rejects"):
        train_quickly("es", "cartpole", "tracker=wandb", override, run_dir="run")
    assert not Path("run").exists()


def test_interrupted_run_is_marked_as_preempted(monkeypatch):
    def raise_keyboard_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("hybrid_search.training.runner.finalize_run", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_quickly("es", "cartpole", "tracker=wandb", "stop.max_iterations=1", run_dir="run")
    assert "preempting" in read_offline_runs("run")[0].record_types


def test_upload_replaces_id_of_deleted_run_and_continues_after_corrupt_run(monkeypatch, capsys):
    for name in ("a", "b"):
        train_quickly("es", "cartpole", "stop.max_iterations=1", run_dir=f"runs/{name}")
    Path("runs/a/summary.json").write_text("{}")
    id_path = Path("runs/b/wandb-id.txt")
    id_path.write_text("stale")
    original_init = wandb.init

    def reject_stale_id(**options):
        if options["id"] == "stale":
            raise wandb.errors.CommError("run stale was previously created and deleted")
        return original_init(**options)

    monkeypatch.setattr(wandb, "init", reject_stale_id)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["upload", "runs"])
    assert "sent: runs/b" in capsys.readouterr().out
    (run,) = read_offline_runs("runs/b")
    assert run.metadata.run_id == id_path.read_text().strip() != "stale"


def test_dashboard_is_saved_once_and_service_error_is_reported(monkeypatch):
    views = {}

    def fetch_view(entity, project, name):
        if name not in views:
            raise ValueError("not found")
        return views[name]

    def save_view(view):
        assert view.name not in views
        views[view.name] = view
        return {"upsertView": {"view": {"name": view.name, "id": "1"}}}

    def raise_api_error(*_):
        raise WandbApiFailedError("no route")

    api_module = "wandb_workspaces.workspaces._api"
    monkeypatch.setattr("hybrid_search.trackers.dashboard.is_online", lambda: True)
    monkeypatch.setattr("hybrid_search.trackers.dashboard.check_api_key", lambda: None)
    monkeypatch.setattr(f"{api_module}.app_url", lambda: "http://127.0.0.1/")
    monkeypatch.setattr(f"{api_module}.fetch_view", fetch_view)
    monkeypatch.setattr(f"{api_module}.upsert_view2", save_view)
    assert create_dashboard("demo", "lab") == create_dashboard("demo", "lab")
    assert len(views) == 1
    monkeypatch.setattr(f"{api_module}.fetch_view", raise_api_error)
    with pytest.raises(HybridSearchError, match="no route"):
        create_dashboard("demo", "lab")
