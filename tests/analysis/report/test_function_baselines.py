"""Function policies and robustness tables in the report, on trained runs."""

import csv
import html
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, train_quickly
from scipy import stats

from hybrid_search import cli, load_policy, load_results, write_report
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds

ENV_ID = "examples.heating.heating:Heating-v0"
REFERENCE = "examples.heating.heating:compute_thermostat_action"
EPISODE_COUNT = 3


def heat_constantly(observation):
    return np.array([5], np.float32)


@pytest.fixture(scope="module")
def runs_path(tmp_path_factory):
    """Train ES on three seeds, and with another step size on one."""
    path = tmp_path_factory.mktemp("heating")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT)
        monkeypatch.chdir(path)
        for lr, seed in ((0.1, 0), (0.1, 1), (0.1, 2), (0.2, 0)):
            overrides = [f"optimizer.lr={lr}", f"seed={seed}", "workers=1", "stop.max_iterations=1"]
            overrides.append(f"eval.final_episodes={EPISODE_COUNT}")
            train_quickly("es", ENV_ID, *overrides, run_dir=path / f"{lr}-{seed}")
        monkeypatch.setattr("hybrid_search.analysis.playback_jobs.get_cpu_count", lambda: 1)
        yield path


def read_rows(name):
    (path,) = Path("report/tables").glob(f"*{name}.csv")
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_estimate(row, column):
    return [float(row[column + suffix]) for suffix in ("", " low", " high")]


def run_final_episodes(policy, seed):
    env = gym.make(ENV_ID)
    returns = np.zeros(EPISODE_COUNT)
    for index, env_seed in enumerate(sample_final_seeds(seed, EPISODE_COUNT)):
        observation, _ = env.reset(seed=int(env_seed))
        truncated = False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(policy(observation))
            returns[index] += reward
    return returns


def compute_paired_estimate(first, second):
    return [np.mean(first - second), *stats.ttest_rel(first, second).confidence_interval()]


def test_function_is_compared_on_the_final_episodes(runs_path, axes_by_figure):
    page = write_report(runs_path, heat_constantly, plots="info.bill_sum", axes="steps").read_text()
    function_returns = np.array([run_final_episodes(heat_constantly, seed) for seed in range(3)])

    function_row = read_rows("summary")[0]
    assert function_row["Configuration"] == "heat_constantly"
    assert float(function_row["Final return"]) == pytest.approx(function_returns.mean())
    assert axes_by_figure["comparison_steps"].lines[-1].get_ydata()[0] == pytest.approx(
        function_returns.mean()
    )
    bill = float(read_rows("info")[0]["bill_sum"])
    assert axes_by_figure["metric_eval_info/bill_sum"].lines[-1].get_ydata()[0] == pytest.approx(
        bill
    )

    seeds_row, episodes_row = read_rows("function_1")
    final_returns = load_results(runs_path)["final_return"].to_numpy()
    assert seeds_row["Pairs"] == "3 seeds"
    assert read_estimate(seeds_row, "Final return") == pytest.approx(
        compute_paired_estimate(final_returns[:3], function_returns.mean(1))
    )
    policy_returns = run_final_episodes(load_policy(runs_path / "0.2-0", best=False), seed=0)
    assert policy_returns.mean() == pytest.approx(final_returns[3])
    assert episodes_row["Pairs"] == "3 episodes"
    assert read_estimate(episodes_row, "Final return") == pytest.approx(
        compute_paired_estimate(policy_returns, function_returns[0]), rel=1e-4
    )
    assert "than heat_constantly in final return" in page


def test_failed_run_counts_as_worst_against_a_function(runs_path, blank_figures):
    shutil.copytree(runs_path, "runs")
    Path("runs/0.1-2/summary.json").unlink()
    Path("runs/0.1-2/failure.txt").write_text("diverged")
    write_report("runs", heat_constantly, show="es lr=0.1", axes=[])
    final_returns = load_results("runs")["final_return"].to_numpy()[:2]
    function_mean = float(read_rows("summary")[0]["Final return"])
    (row,) = read_rows("function_1")
    assert row["Pairs"] == "3 seeds"
    expected_difference = np.mean([*final_returns, final_returns.min()]) - function_mean
    assert float(row["Final return"]) == pytest.approx(expected_difference)


def test_command_takes_a_reference_and_a_robustness_directory(runs_path, blank_figures):
    conditions = "env.kwargs.heat_loss=0.25,0.35"
    cli.main(
        ["eval", str(runs_path / "0.2-0"), REFERENCE, conditions, "--episodes=2", "--out=hard"]
    )
    arguments = ["report", str(runs_path), "hard", REFERENCE, "--rename", REFERENCE, "mine"]
    arguments += ["--metric", "info.discomfort_sum", "--lower-is-better", "--band", "iqr"]
    cli.main([*arguments, "--plot", "es_lr", "--column", "info.bill_max", "--axis", "steps"])

    page = html.unescape(Path("report/index.html").read_text())
    assert "worse than mine in discomfort_sum" in page
    assert "interquartile range" in page
    assert "mine has the highest mean return in 2 of 2 conditions" in page
    assert list(read_rows("function_1")[0])[2::3] == ["discomfort_sum", "Final return", "bill_max"]
    assert list(read_rows("robustness_hard_info")[0]) == ["Condition", "Policy", "bill_max"]
    with Path("hard/robustness.csv").open(newline="") as file:
        expected_returns = [row["mean_return"] for row in csv.DictReader(file)]
    assert [row["Mean return"] for row in read_rows("robustness_hard_returns")] == expected_returns

    assert "Robustness hard" in write_report("hard", out="alone").read_text()


def test_function_that_fails_on_every_task_raises(runs_path):
    with pytest.raises(HybridSearchError, match="shape"):
        write_report(runs_path, lambda observation: np.zeros(4))
    with pytest.raises(ConfigError, match="Pass a directory that contains runs too"):
        write_report(heat_constantly)
    assert not Path("report").exists()


@pytest.mark.slow
def test_function_that_fails_on_one_task_is_omitted_there(runs_path, blank_figures):
    train_quickly("es", "CartPole-v1", "workers=1", "stop.max_iterations=1", run_dir="cartpole")
    page = write_report(runs_path, "cartpole", heat_constantly, axes=[]).read_text()
    assert page.count("heat_constantly is omitted, because it failed") == 1
    assert page.count("Difference from heat_constantly") == 1
