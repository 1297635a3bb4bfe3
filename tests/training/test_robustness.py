"""`evaluate` and `hybrid-search eval` on several policies and conditions."""

import random
import shutil
import threading
from contextlib import chdir
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import tank_env
from helpers import get_small_overrides, mark_slow_except, train_quickly
from scipy import stats

from hybrid_search import HybridSearchError, cli, evaluate, load_policy
from hybrid_search.analysis.final_episodes import evaluate_on_final_episodes
from hybrid_search.analysis.robustness_files import find_robustness_tables, load_robustness_table
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds

TANK = "tank_env:Tank-v0"
CONTROLLER = "tank_env:fill_to_target"


def train_run(env, run_dir, *overrides):
    short_run = [*get_small_overrides("es"), "stop.max_iterations=1", "network.init=torch"]
    return train_quickly("es", env, *short_run, *overrides, run_dir=run_dir)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with two seeds of one configuration, and a run with a wrapper and a leak."""
    directory = tmp_path_factory.mktemp("project")
    with chdir(directory):
        train_run(TANK, "seeds/0")
        train_run(TANK, "seeds/1", "seed=1")
        wrappers = "env.wrappers=[tank_env:NegatedObservation]"
        train_run(TANK, "wrapped", wrappers, "env.kwargs.leak=0.3")
    return directory


@pytest.fixture
def skip_figure(monkeypatch):
    module = "hybrid_search.analysis.robustness_files"
    monkeypatch.setattr(f"{module}.draw_robustness", lambda *_: None)
    monkeypatch.setattr(f"{module}.render_figure", lambda _: {"png": b"", "pdf": b""})


def run_plain_loop(policy, episode_count, seed=0, **kwargs):
    """Return each episode's return, from a loop that shares no code with `evaluate`."""
    env = tank_env.Tank(**kwargs)
    returns = np.zeros(episode_count)
    for index, env_seed in enumerate(sample_final_seeds(seed, episode_count).tolist()):
        observation, _ = env.reset(seed=env_seed)
        for _ in range(tank_env.EPISODE_LENGTH):
            action = np.float32(np.clip(np.ravel(policy(observation)), 0, 1))
            observation, reward, *_ = env.step(action)
            returns[index] += reward
    return returns


def test_command_prints_and_writes_the_statistics_of_a_plain_loop(project, capsys):
    run = str(project / "seeds/0")
    Path("low.txt").write_text("0.5")
    Path("high.txt").write_text("2")
    conditions = ["env.kwargs.leak=0.1,0.2", "env.kwargs.target_path=low.txt,high.txt"]
    options = ["--episodes", "30", "--workers", "1", "--out", "out"]
    cli.main(["eval", run, *options, CONTROLLER, *conditions])

    (table_path,) = find_robustness_tables([Path()])
    table = load_robustness_table(table_path).set_index(["policy", "condition"])
    assert len(table) == 8
    row = table.loc[run, "leak=0.2 target_path=high.txt"]
    kwargs = {"leak": 0.2, "target_path": "high.txt"}
    returns = run_plain_loop(load_policy(run), 30, **kwargs)
    baseline_returns = run_plain_loop(tank_env.fill_to_target, 30, **kwargs)
    assert row["mean_return"] == pytest.approx(returns.mean())
    assert row["worst_decile"] == pytest.approx(np.sort(returns)[:3].mean())
    mean_interval = stats.ttest_1samp(returns, 0).confidence_interval()
    assert (row["return_low"], row["return_high"]) == pytest.approx(mean_interval)
    paired_interval = stats.ttest_rel(returns, baseline_returns).confidence_interval()
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(paired_interval)

    episodes = pd.read_csv("out/episodes.csv").groupby(["policy", "condition"]).get_group(row.name)
    assert episodes["episode_return"].tolist() == pytest.approx(returns)
    assert episodes["info.inflow_sum"].mean() == pytest.approx(row["info.inflow_sum"])
    assert Path("out/robustness.png").read_bytes().startswith(b"\x89PNG")
    output = capsys.readouterr().out
    assert f"Difference from {CONTROLLER}" in output
    assert "inflow_sum" in output


def create_hysteresis_controller():
    """Return a closure whose state carries over between episodes, since it has no `reset`."""
    is_open = False

    def compute_inflow(observation):
        nonlocal is_open
        is_open = observation[0] < (1.8 if is_open else 0.4)
        return 0.3 * is_open

    return compute_inflow


def test_results_do_not_depend_on_workers(project, monkeypatch, caplog):
    monkeypatch.setitem(tank_env.module_state, "gain", 0.5)  # A worker imports the default.
    lock = threading.Lock()

    def evaluate_policies(worker_count):
        rng = np.random.default_rng(0)
        policies = {
            "run": project / "seeds/0",
            "reference": CONTROLLER,
            "lambda": lambda observation: 1 - observation,
            "global generator": tank_env.sample_inflow,
            "own generator": lambda _: rng.random(),
            "reset": "tank_env:RampController",
            "no reset": create_hysteresis_controller(),
            "module state": tank_env.fill_with_module_gain,
            "unpicklable": lambda _: float(lock.locked()),
            "raises": tank_env.fail_above_limit,
        }
        overrides = ["env.kwargs.leak=0.1,-0.5"]
        return evaluate(policies, overrides=overrides, episodes=16, workers=worker_count)

    state_before = random.getstate()
    table = evaluate_policies(1)
    assert random.getstate() == state_before
    pd.testing.assert_frame_equal(table, evaluate_policies(2), check_exact=True)
    assert caplog.text.count("One core runs") == 3
    (failure,) = table[table["error"].notna()].itertuples()
    assert (failure.policy, failure.condition) == ("raises", "leak=-0.5")
    assert "the level is above 3 (tank_env.py, line" in failure.error


@pytest.mark.slow
def test_worker_that_dies_loses_only_its_cell():
    overrides = ["env.kwargs.leak=0.1,-0.9,0.2"]
    table = evaluate("tank_env:exit_above_limit", TANK, overrides, episodes=4, workers=2)
    assert table["mean_return"].notna().tolist() == [True, False, True]
    assert "died" in table["error"][1]


def test_seeds_of_a_directory_are_pooled(project):
    table = evaluate([project / "seeds", CONTROLLER], episodes=20, workers=1)
    assert table["runs"].tolist() == [2, 1]
    row = table.iloc[0]
    assert row["seed"] not in (0, 1)
    policies = [load_policy(project / "seeds" / name) for name in "01"]
    returns = np.array([run_plain_loop(policy, 20, row["seed"]) for policy in policies])
    # The variance is the sum of two variances of means, as in Welch's test.
    low, high = stats.ttest_ind(
        returns.mean(0), returns.mean(1), equal_var=False
    ).confidence_interval()
    assert row["mean_return"] == pytest.approx(returns.mean())
    assert row["return_high"] - row["return_low"] == pytest.approx(high - low)


def test_runs_keep_their_own_envs_and_a_function_gets_the_bare_one(project):
    policies = {"bare": project / "seeds/0", "wrapped": project / "wrapped", "pid": CONTROLLER}
    table = evaluate(policies, episodes=3, workers=1).set_index(["policy", "condition"])
    assert table.index.tolist() == [
        ("bare", "leak=default"),
        ("pid", "leak=default"),
        ("wrapped", "leak=0.3"),
        ("pid", "leak=0.3"),
    ]
    policy = load_policy(project / "wrapped")
    policy_return = run_plain_loop(lambda level: policy(-level), 3, leak=0.3).mean()
    function_return = run_plain_loop(tank_env.fill_to_target, 3, leak=0.3).mean()
    difference = table["difference"]["wrapped", "leak=0.3"]
    assert difference == pytest.approx(policy_return - function_return)


def test_function_can_get_the_wrappers_of_a_run(project):
    policy = load_policy(project / "wrapped")
    table = evaluate([policy, policy.__call__], episodes=3, workers=1, wrap_functions=True)
    assert table["difference"][0] == 0
    (episodes,) = evaluate_on_final_episodes(
        policy.__call__, [project / "wrapped"], wrap_functions=True
    )
    assert episodes.returns.mean() == pytest.approx(table["mean_return"][0])


ENV_CASES = {
    "masks": ("rich_envs:MaskedChoice-v0",),
    "vector": ("vector_envs:StepCounter-v0",),
    "sync vector": ("CartPole-v1", "env.backend=vector"),
    "nested spaces": ("rich_envs:CompositeSpaces-v0",),
    "recurrent": ("rich_envs:CueRecall-v0", "network=gru"),
    "compiled": ("u_wall",),
    "envpool substitute": ("CartPole-v1", "env.backend=envpool"),
    "envpool": ("CartPole-v1", "env.backend=envpool", "env.kwargs.max_episode_steps=15"),
    "state leak": ("awkward_envs:DatasetIterator-v0",),
    "isolated": ("awkward_envs:GlobalRng-v0",),
}


@pytest.mark.parametrize("case", mark_slow_except(["masks", "vector"], list(ENV_CASES)))
def test_function_runs_the_same_episodes_as_a_trained_policy(case, skip_figure):
    env, *overrides = ENV_CASES[case]
    if "envpool" in case:
        pytest.importorskip("envpool")
    result = train_run(env, "run", *overrides)
    evaluate({"run": result, "function": result.policy.__call__}, episodes=5, workers=1, out="out")
    episodes = pd.read_csv("out/episodes.csv").drop(columns="run").set_index("policy")
    expected = episodes.loc["run"].reset_index(drop=True)
    pd.testing.assert_frame_equal(episodes.loc["function"].reset_index(drop=True), expected)


def test_each_sub_env_has_its_own_stateful_function():
    class AlternatingController:
        def reset(self):
            self.step_count = 0

        def __call__(self, observation):
            assert observation[1] == self.step_count
            self.step_count += 1
            return self.step_count % 2

    table = evaluate(AlternatingController, "vector_envs:StepCounter-v0", episodes=3)
    assert table["mean_return"][0] == pytest.approx((3 + 10 + 21) / 3)


def test_factory_gets_the_conditions_as_arguments():
    def create_env(leak=0.1):
        return gym.wrappers.TimeLimit(tank_env.Tank(leak), tank_env.EPISODE_LENGTH)

    result = train_run(create_env, "run")
    with pytest.raises(ConfigError, match="Pass the same factory"):
        evaluate(result)
    policies = [result, tank_env.keep_closed]
    table = evaluate(policies, create_env, ["env.kwargs.leak=0.1,0.4"], episodes=3, workers=1)
    assert table["mean_return"][0] == pytest.approx(result.summary["best_return"])
    expected_return = run_plain_loop(tank_env.keep_closed, 3, leak=0.4).mean()
    assert table["mean_return"][3] == pytest.approx(expected_return)


def test_failed_condition_keeps_the_others_and_sets_the_exit_status(skip_figure, capsys):
    Path("valid.txt").write_text("1")
    overrides = [f"env={TANK}", "env.isolate=false", "env.kwargs.target_path=valid.txt,absent.txt"]
    with pytest.raises(SystemExit, match="1"):
        cli.main(["eval", CONTROLLER, *overrides, "--workers", "1", "--out", "out"])
    assert "FileNotFoundError" in capsys.readouterr().out
    table = load_robustness_table(Path("out/robustness.csv"))
    assert table["mean_return"].notna().tolist() == [True, False]


def test_output_replaces_only_an_earlier_evaluation(skip_figure):
    for episode_count in (2, 3):
        table = evaluate({"=1+1": CONTROLLER}, TANK, episodes=episode_count, workers=1, out="out")
    stored_table = load_robustness_table(Path("out/robustness.csv"))
    assert stored_table["episodes"][0] == 3
    assert stored_table["policy"][0] == "=1+1"
    assert Path("out/robustness.csv").read_text().splitlines()[1].startswith("'=1+1,")
    assert stored_table.columns.tolist() == table.columns.tolist()

    Path("episodes.csv").write_text("my data")
    with pytest.raises(ConfigError, match=r"would overwrite episodes\.csv"):
        evaluate(CONTROLLER, TANK, out=".")
    assert Path("episodes.csv").read_text() == "my data"


def test_literal_secret_is_not_in_the_table():
    def create_env(password):
        assert password == "hunter2"
        return gym.make("Tank-v0")

    table = evaluate(CONTROLLER, create_env, ["env.kwargs.password=hunter2"], episodes=1)
    assert "hunter2" not in table.to_csv()


@pytest.mark.slow
def test_different_modules_with_one_name_are_rejected(monkeypatch):
    Path("first").mkdir()
    source = Path(tank_env.__file__).read_text().replace("Tank-v0", "LocalTank-v0")
    Path("first/local_tank.py").write_text(source)
    with chdir("first"):
        monkeypatch.syspath_prepend(Path.cwd())
        train_run("local_tank:LocalTank-v0", "run")
    shutil.copy("first/local_tank.py", ".")
    evaluate(["first/run", CONTROLLER], episodes=1, workers=1)
    Path("local_tank.py").write_text(source.replace("leak=0.1", "leak=0.2"))
    with pytest.raises(HybridSearchError, match=r"can use only one local_tank\.py"):
        evaluate(["first/run", CONTROLLER], episodes=1, workers=1)


@pytest.mark.slow
def test_play_records_a_function_in_the_env_of_a_run(capsys):
    train_run("pendulum", "run", "env.max_episode_steps=5")
    Path("idle_policy.py").write_text("def act(observation):\n    return 0.0\n")
    cli.main(["play", "idle_policy:act", "run"])
    expected_return = evaluate(["idle_policy:act", "run"], episodes=1, workers=1)["mean_return"][0]
    assert float(capsys.readouterr().out.split()[1][:-1]) == pytest.approx(expected_return, 0.01)
    assert Path("episode.mp4").stat().st_size


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (f"eval {CONTROLLER}", "no env of its own"),
        (f"eval env={TANK}", "no policy was given"),
        (f"eval tank_env.py:fill_to_target env={TANK}", "as in `import`"),
        (f"eval RUN {CONTROLLER} env.kwargs.leek=1,2", "It takes leak, target_path"),
        ("eval RUN env.kwargs.leak=interval(0,1)", "not a list of values"),
        ("eval RUN env.kwargs.leak=range(40) env.kwargs.x=range(40)", "more than 1,000 conditions"),
        ("eval RUN env.kwargs.leak=1,2 env.kwargs.leak=3", "set twice"),
        ("eval RUN --episodes 20000000", "exceeds the limit"),
        ("eval RUN --baseline other", "baseline=other is not a policy"),
        ("play RUN env.kwargs.leak=1,2", "one policy in one env"),
        (f"export {CONTROLLER} policy.onnx", "is a function"),
    ],
)
def test_invalid_arguments_exit_with_message(command_line, message, project, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command_line.replace("RUN", str(project / "seeds/0")).split())
    assert message in capsys.readouterr().err
