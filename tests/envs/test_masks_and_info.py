"""Action masks, and the scalars in `info`."""

import csv
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import PAPER_ALGORITHMS, get_small_overrides, run_command, train_quickly
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hybrid_search import cli
from hybrid_search._utils.info_keys import select_main_info_keys
from hybrid_search.envs.info import (
    MAX_INFO_KEYS,
    InfoAggregator,
    add_step_info,
    average_episode_infos,
    extract_episode_info,
)
from hybrid_search.errors import ConfigError, EnvError

MASKED_ENV = "env.id=rich_envs:MaskedChoice-v0"


@pytest.mark.slow
@pytest.mark.parametrize("mask_source", ["info", "method", "observation"])
def test_ppo_solves_env_that_requires_mask(mask_source):
    result = train_quickly(
        "ppo",
        "gym",
        MASKED_ENV,
        f"env.kwargs.mask_source={mask_source}",
        "algo.horizon=32",
        "algo.epochs=4",
        "optimizer.lr=0.01",
        "stop.max_iterations=30",
    )
    assert result.summary["final_return"] == 4
    expected_info = {"is_success": 1, "is_success_sum": 1, "misses": 0, "misses_sum": 0}
    assert expected_info.items() <= result.summary["info"].items()
    first_row = result.metrics[0]
    last_row = result.metrics[-1]
    assert first_row["entropy"] < np.log(3) + 1e-6  # Three of the six actions are legal.
    assert first_row["train_info/misses"] == pytest.approx(4 - first_row["train_return"])
    assert first_row["train_info/is_success"] < 0.2 < last_row["eval_info/is_success"]


@pytest.mark.parametrize("algo", PAPER_ALGORITHMS)
def test_every_algorithm_applies_mask_over_two_actions(algo):
    overrides = ["env.kwargs.action_count=2", *get_small_overrides(algo), "stop.max_iterations=2"]
    result = train_quickly(algo, "gym", MASKED_ENV, *overrides)
    assert result.summary["final_return"] == 4
    assert result.metrics[-1]["train_info/is_success"] == 1


def test_loaded_policy_requires_mask_unless_observation_contains_it():
    overrides = [MASKED_ENV, *get_small_overrides("es"), "stop.max_iterations=1"]
    observation = np.zeros(1)
    mask = np.arange(6) == 4
    policy = train_quickly("es", "gym", *overrides).policy
    assert policy(observation, mask) == 4
    invalid_cases = [(None, "Pass the env's"), (np.zeros(6), "no action"), (mask[1:], "6 flags")]
    for invalid_mask, message in invalid_cases:
        with pytest.raises(ValueError, match=message):
            policy(observation, invalid_mask)

    policy = train_quickly("es", "gym", *overrides, "env.kwargs.mask_source=observation").policy
    assert policy({"view": observation, "action_mask": mask}) == 4


@pytest.mark.parametrize(
    ("override", "error_type", "message"),
    [
        ("env.kwargs.defect=empty", EnvError, "allows no action, though the episode has not ended"),
        ("env.kwargs.defect=short", ConfigError, "needs 6 flags"),
        ("env.kwargs.defect=additive", ConfigError, "not 0s and 1s"),
        ("env.kwargs.defect=reset", ConfigError, "at some steps only"),
        ("env.kwargs.defect=steps", ConfigError, "but `reset` does not"),
        ("env.use_masks=false", AssertionError, "is illegal"),
    ],
)
def test_invalid_or_ignored_mask_raises(override, error_type, message):
    overrides = [MASKED_ENV, override, *get_small_overrides("ppo"), "stop.max_iterations=1"]
    with pytest.raises(error_type, match=message):
        train_quickly("ppo", "gym", *overrides)


def test_episode_info_keeps_only_finite_scalars_with_valid_keys():
    info = {
        "float": np.float32(2),
        "flag": np.array([True]),
        "nan": np.nan,
        "list": [1],
        "string": "1",
        "array": np.ones(2),
        "dict": {"nested": 1},
        5: 1,
        '"': 1,
    }
    episode_info = reduce_infos(info | {"nan": 5, "hash": 10**400}, info)
    main_info = {key: episode_info[key] for key in select_main_info_keys(episode_info)}
    assert main_info == {
        "float": 2,
        "float_sum": 4,
        "flag": 1,
        "flag_sum": 2,
        "nan_sum": 5,
        "nan_nonfinite_sum": 1,
    }
    assert episode_info["nan_mean"] == episode_info["nan_min"] == episode_info["nan_max"] == 5


def reduce_infos(*step_infos):
    statistics_by_key = {}
    for info in step_infos:
        add_step_info(statistics_by_key, info)
    return extract_episode_info(step_infos[-1], statistics_by_key)


@pytest.mark.parametrize("key", ["cost_sum", "cost_mean", "cost_min", "cost_max"])
def test_key_that_env_reports_takes_precedence_over_reduction(key):
    episode_info = reduce_infos({"cost": 2}, {"cost": 1, key: 7})
    assert InfoAggregator().compute_metrics("train_info", [episode_info])[f"train_info/{key}"] == 7


def test_sum_of_rare_event_is_averaged_over_all_episodes():
    means = average_episode_infos([{"crash": 1, "crash_sum": 2}, {}, {}, {}])
    assert means == {"crash": 1, "crash_sum": 0.5}


class PeriodicCost(gym.Env):
    """Episodes last 7 steps, of which the second and the fifth cost 1.5. `reset` reports 100."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {"cost": 100.0}

    def step(self, action):
        self.step_count += 1
        has_cost = np.bool_(self.step_count % 3 == 2)
        info = {"cost": 1.5 * has_cost, "has_cost": has_cost, "level": -self.step_count}
        if self.step_count == 3:
            info["event"] = 1
        return np.float32([self.step_count]), 0.0, self.step_count == 7, False, info


@pytest.mark.parametrize("autoreset_mode", [None, "NextStep", "SameStep", "Disabled"])
def test_per_step_info_is_reduced_over_episodes_that_span_a_resume(autoreset_mode):
    def create_env():
        if autoreset_mode:
            return gym.vector.SyncVectorEnv([PeriodicCost] * 2, autoreset_mode=autoreset_mode)
        return PeriodicCost()

    overrides = [*get_small_overrides("ppo"), "optimizer.schedule=null"]
    train_quickly("ppo", create_env, *overrides, "stop.max_iterations=1", run_dir="run")
    result = train_quickly("ppo", create_env, *overrides, "stop.max_iterations=2", run_dir="run")
    suffixes = ("", "_sum", "_mean", "_min", "_max")
    expected_values = {
        "cost": (0, 3, 3 / 7, 0, 1.5),
        "has_cost": (0, 2, 2 / 7, 0, 1),
        "level": (-7, -28, -4, -7, -1),
        "event": (None, 1, 1, 1, 1),
    }
    expected = {
        name + suffix: value
        for name, values in expected_values.items()
        for suffix, value in zip(suffixes, values, strict=True)
        if value is not None
    }
    assert result.summary["info"] == pytest.approx(expected)
    assert result.metrics[-1]["eval_info/level_max"] == -1
    assert "train_info/level_max" not in result.metrics[-1]
    assert [row["train_info/cost_sum"] for row in result.metrics] == [3, 3]


def test_info_keys_are_limited_per_episode_and_keep_is_success():
    info = {f"a{index}": index for index in range(1000)} | {"is_success": True}
    episode_info = reduce_infos(info)
    assert len(select_main_info_keys(episode_info)) == MAX_INFO_KEYS
    assert {"is_success", "is_success_sum", "a0", "a0_sum", "a0_max"} <= episode_info.keys()


def test_info_keys_are_limited_per_run():
    aggregator = InfoAggregator()
    metric_names = set()
    for index in range(100):
        metric_names.update(aggregator.compute_metrics("train_info", [{f"a{index}": 1.0}]))
    assert len(metric_names) == MAX_INFO_KEYS


def test_info_metrics_are_sent_to_tracker():
    result = train_quickly("es", "gym", MASKED_ENV, "stop.max_iterations=1", "tracker=tensorboard")
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert {"train/info/misses", "eval/info/misses_sum"} <= set(events.Tags()["scalars"])
    logged_misses = events.Scalars("eval/final_info/misses")[0].value
    assert logged_misses == pytest.approx(result.summary["info"]["misses"])


@pytest.mark.slow
def test_sweep_minimizes_info_objective_and_report_shows_it():
    process = run_command(
        "-m",
        "algo=es",
        MASKED_ENV,
        "stop.max_iterations=1",
        "env.kwargs.action_count=30,2",
        "hydra.sweeper.objective=info.misses",
        "hydra.sweeper.direction=minimize",
        "hydra.sweep.dir=sweep",
    )
    assert process.returncode == 0, process.stderr
    best_row, worst_row = csv.DictReader(Path("sweep/results.csv").read_text().splitlines())
    assert best_row["env.kwargs.action_count"] == "2"
    assert float(best_row["objective"]) == 0
    summary = json.loads(Path("sweep/trial-0000/seed-0/summary.json").read_text())
    assert float(worst_row["objective"]) == summary["info"]["misses"] > 1
    cli.main(["report", "sweep"])
    assert "is_success" in next(Path("report/tables").glob("*_info.csv")).read_text()
    assert "best so far is trial-0001, with info.misses 0" in Path("report/index.html").read_text()
