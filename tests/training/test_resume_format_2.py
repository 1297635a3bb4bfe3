"""A run that was stored in format 2 continues by its original command and by `resume`."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, mark_slow_except

import hybrid_search
from hybrid_search import cli, load_policy
from hybrid_search.storage.run_directory import RunDirectory

FIXTURES = ROOT / "tests/storage/format_2"
COMMANDS = json.loads((FIXTURES / "commands.json").read_text("utf-8"))
# The stored runs whose commands use no renamed setting.
RUN_NAMES = ["ppo", "es", "es_pgpe", "es_ppo_paper", "linear", "module", "vector_env"]


def assert_equals_finished_fixture(name):
    """Compare within a tolerance, because the fixture may come from another type of CPU."""
    expected_path = FIXTURES / "finished" / name
    expected_summary = RunDirectory(expected_path).read_summary()
    summary = RunDirectory("run").read_summary()
    for key in ("iterations", "env_steps", "stop_reason"):
        assert summary[key] == expected_summary[key]
    expected_params = load_policy(expected_path, best=False).parameters
    np.testing.assert_allclose(
        load_policy("run", best=False).parameters, expected_params, atol=1e-5
    )


@pytest.mark.parametrize("name", mark_slow_except(["ppo", "es", "es_ppo_paper"], RUN_NAMES))
def test_original_command_continues_the_run(name, monkeypatch, caplog):
    monkeypatch.syspath_prepend(FIXTURES)
    shutil.copytree(FIXTURES / "unfinished" / name, "run")
    stored_rows = RunDirectory("run").read_metrics()
    result = hybrid_search.train(overrides=COMMANDS[name].split(), run_dir="run", quiet=True)
    # The rows include timings, so a restart from the beginning would change them.
    assert result.metrics[: len(stored_rows)] == stored_rows
    assert_equals_finished_fixture(name)
    retained_messages = {text for text in caplog.messages if "Keeping the stored" in text}
    assert retained_messages <= {"Keeping the stored stop.allow_overshoot=true."}


@pytest.mark.parametrize("name", ["ppo_torch", "gru"])
def test_resume_continues_a_run_whose_command_has_renamed_settings(name):
    shutil.copytree(FIXTURES / "unfinished" / name, "run")
    stored_rows = RunDirectory("run").read_metrics()
    cli.main(["resume", "run"])
    assert RunDirectory("run").read_metrics()[: len(stored_rows)] == stored_rows
    assert_equals_finished_fixture(name)
