"""A function baseline is compared like for like, and a robustness table survives its files."""

import csv
import html
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import QUICK_OVERRIDES

import hybrid_search

REWARD = {"value": 1.0}


class RareEventEnv(gym.Env):
    """One step with a reward that ignores the action. Only some episodes report `crash`."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"crash": 1.0} if self.np_random.random() < 0.3 else {}
        return np.zeros(1, np.float32), REWARD["value"], True, False, info


def idle(observation):
    return 0


@pytest.fixture(autouse=True)
def use_one_process(monkeypatch):
    monkeypatch.setattr("hybrid_search.analysis.playback_jobs.get_cpu_count", lambda: 1)


def train_runs():
    for seed in range(2):
        overrides = [f"seed={seed}", "stop.max_iterations=1", "eval.final_episodes=20", "workers=1"]
        hybrid_search.train(
            "es", RareEventEnv, [*QUICK_OVERRIDES, *overrides], f"runs/{seed}", quiet=True
        )


@pytest.mark.parametrize("current_reward", [1.0, 50.0])
def test_equal_policies_tie_despite_rare_events_and_a_changed_env(
    current_reward, monkeypatch, blank_figures
):
    train_runs()
    monkeypatch.setitem(REWARD, "value", current_reward)
    page = hybrid_search.write_report("runs", idle, env_factory=RareEventEnv).read_text()
    assert ("The env has changed" in page) == (current_reward != 1)
    rows = []
    for path in Path("report/tables").glob("*.csv"):
        with path.open(newline="") as file:
            rows += [row for row in csv.DictReader(file) if "Pairs" in row]
    (row,) = rows
    assert float(row["Final return"]) == 0
    assert float(row["crash_sum"]) == pytest.approx(0)


def test_report_keeps_the_labels_and_metrics_of_an_evaluation(blank_figures, monkeypatch):
    monkeypatch.setattr(
        "hybrid_search.analysis.robustness_files.render_figure", lambda _: {"png": b"", "pdf": b""}
    )
    train_runs()
    hybrid_search.evaluate(
        {"+20% gain": idle, "old": idle},
        env=RareEventEnv,
        episodes=20,
        metrics=["crash_max"],
        out="robustness",
        workers=1,
    )
    path = hybrid_search.write_report("runs", "robustness", rename={"old": "renamed"})
    page = html.unescape(path.read_text())
    assert "+20% gain" in page
    assert "'+20% gain" not in page
    assert "renamed" in page
    assert "crash_max" in page
    with Path("robustness/episodes.csv").open(newline="") as file:
        assert {row["info.crash_sum"] for row in csv.DictReader(file)} == {"0.0", "1.0"}
