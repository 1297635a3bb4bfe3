"""A stored run belongs to one env, which is identified by its fingerprint and not by its id."""

import importlib
import sys
from functools import partial
from pathlib import Path

import awkward_envs
import gymnasium as gym
import pytest
from helpers import get_small_overrides, snapshot_directory, train_quickly

from hybrid_search.analysis.loading.groups import group_runs
from hybrid_search.analysis.loading.runs import Run
from hybrid_search.errors import ConfigError

SHORT_RUN = [*get_small_overrides("ppo"), "optimizer.schedule=null", "stop.max_iterations=2"]
MODULE_SOURCE = """
import awkward_envs, gymnasium as gym, numpy as np

class UserEnv(awkward_envs.ConstantReward):
    observation_space = gym.spaces.Box(0, 999, (1,))
    def get_observation(self):
        return np.float32([self.step_count * (1 if self.step_count < 150 else 2)] * 1)
    def compute_reward(self, action):
        return 3.0

gym.register("UserEnv-v0", UserEnv, max_episode_steps=500)
"""


@pytest.fixture
def write_env_module(monkeypatch, tmp_path):
    """Provide a function that writes `user_env.py`, with `(old, new)` text replacements."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_module():
        sys.modules.pop("user_env", None)
        gym.registry.pop("UserEnv-v0", None)
        importlib.invalidate_caches()

    def write_module(*replacements):
        source = MODULE_SOURCE
        for old_text, new_text in replacements:
            source = source.replace(old_text, new_text)
        Path("user_env.py").write_text(source)
        unload_module()

    yield write_module
    unload_module()


def train_on_user_env(iteration_count, *overrides):
    return train_quickly(
        "ppo",
        None,
        "env.id=user_env:UserEnv-v0",
        *SHORT_RUN,
        "algo.horizon=100",
        f"stop.max_iterations={iteration_count}",
        *overrides,
        run_dir="run",
    )


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ([("3.0", "4.0")], "different observations or rewards"),
        ([("(1,)", "(2,)"), ("] * 1", "] * 2")], "its spaces differ"),
        ([("=500", "=400")], "time limit is 400, not 500"),
        # This change lies beyond the steps of the trace.
        ([("else 2", "else 3")], "user_env was source .* the stored episodes"),
    ],
)
def test_edit_that_changes_behaviour_cannot_be_declared_harmless(
    replacements, message, write_env_module
):
    write_env_module()
    train_on_user_env(2)
    snapshot = snapshot_directory("run")
    write_env_module(*replacements)
    with pytest.raises(ConfigError, match=f"holds a run on another env: .*{message}"):
        train_on_user_env(3, "accept_code_change=true")
    assert snapshot_directory("run") == snapshot


def test_edit_without_effect_is_recorded_in_version_history(write_env_module):
    write_env_module()
    train_on_user_env(2)
    write_env_module(("class UserEnv", "# A comment.\nclass UserEnv"))
    first_entry, second_entry = train_on_user_env(3).summary["stretches"]
    assert first_entry["from_env_steps"] == 0
    assert second_entry["from_env_steps"] == 400
    assert first_entry["versions"]["user_env"] != second_entry["versions"]["user_env"]
    assert first_entry["versions"]["torch"] == second_entry["versions"]["torch"]


def create_closure_factory(episode_length):
    return lambda: gym.wrappers.TimeLimit(awkward_envs.NoTimeLimit(episode_length), 300)


@pytest.mark.parametrize(
    ("factory", "other_factory"),
    [
        (lambda: gym.make("Pendulum-v1", g=5.0), lambda: gym.make("Pendulum-v1", g=6.0)),
        # The envs of the remaining pairs differ only beyond the steps of the trace.
        (create_closure_factory(200), create_closure_factory(201)),
        (
            lambda: awkward_envs.NoTimeLimit(episode_length=max(1, 200)),
            lambda: awkward_envs.NoTimeLimit(episode_length=max(1, 201)),
        ),
        (
            partial(awkward_envs.NoTimeLimit, episode_length=200),
            partial(awkward_envs.NoTimeLimit, episode_length=201),
        ),
    ],
)
def test_factories_with_same_name_have_different_fingerprints(factory, other_factory):
    result = train_quickly("ppo", factory, *SHORT_RUN, run_dir="a")
    assert train_quickly("ppo", factory, *SHORT_RUN, run_dir="a").summary == result.summary
    with pytest.raises(ConfigError, match="holds a run on another env"):
        train_quickly("ppo", other_factory, *SHORT_RUN, run_dir="a")
    train_quickly("ppo", factory, *SHORT_RUN, "seed=1", run_dir="b")
    train_quickly("ppo", other_factory, *SHORT_RUN, "seed=2", run_dir="c")
    tasks = group_runs(Run.load(Path(name)) for name in "abc")
    assert [[run.path.name for run in task.groups[0].runs] for task in tasks] == [["a", "b"], ["c"]]


def test_factory_that_mutates_its_closure_can_resume():
    call_log = []

    def create_env():
        call_log.append("called")
        return gym.make("ConstantReward-v0")

    first_result = train_quickly("ppo", create_env, *SHORT_RUN, run_dir="run")
    first_seconds = [row["seconds"] for row in first_result.metrics]
    resumed = train_quickly("ppo", create_env, *SHORT_RUN, "stop.max_iterations=3", run_dir="run")
    assert [row["iteration"] for row in resumed.metrics] == [1, 2, 3]
    # A restart would reproduce every value of the first two rows, except for their timings.
    assert [row["seconds"] for row in resumed.metrics[:2]] == first_seconds


@pytest.mark.parametrize("env_id", ["awkward_envs:Curriculum-v0", "Local-v0"])
def test_env_that_differs_in_workers_is_stepped_in_main_process(env_id, monkeypatch, caplog):
    """Workers import modules anew, so they lack a script's patches and registrations."""
    monkeypatch.setattr(awkward_envs.Curriculum, "compute_reward", lambda *_: 9.0)
    monkeypatch.setitem(gym.registry, "Local-v0", gym.spec("Curriculum-v0"))
    result = train_quickly("ppo", lambda: gym.make(env_id), *SHORT_RUN, "workers=2")
    assert result.metrics[-1]["train_return"] == 2 * 9
    assert caplog.text.count("One core steps") == 1
