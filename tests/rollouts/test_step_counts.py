"""The probe and the executors report exactly the `step` calls that the env itself counts."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from counting_envs import read_step_count
from helpers import compose_settings

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.descriptor import open_env
from hybrid_search.rollouts.executors.factory import create_executor
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise
from hybrid_search.runtime.context import create_architecture

ENV_COUNT = 2
HORIZON = 20
COUNTING_ENV = "env.id=counting_envs:Counting-v0"
COUNTING_VECTOR_ENV = "env.id=counting_envs:CountingVector-v0"


def create_env_and_policy(overrides):
    settings = compose_settings("algo=ppo", *overrides)
    descriptor = open_env(settings.env)
    architecture = create_architecture(settings.network, descriptor, has_critic=True, seed=0)
    params = np.zeros((1, architecture.param_count), np.float32)
    action_map = ActionTransform.from_space(descriptor.action_space).to_array()
    return descriptor, PolicyParams.create(architecture, params, action_map, None)


def use_executor(overrides, worker_count):
    """Call each method that steps an env. Return the descriptor, the executor and episodes."""
    descriptor, policy = create_env_and_policy(overrides)
    rng = np.random.default_rng(0)
    noise = sample_exploration_noise(policy.architecture.action, (ENV_COUNT, HORIZON), rng)
    members = np.zeros(ENV_COUNT, np.int64)
    seeds = np.arange(ENV_COUNT) * 100

    with closing(create_executor(descriptor, worker_count)) as executor:
        executor.warm_up(policy)
        sampler = executor.create_sampler(members, seeds, HORIZON)
        sampler.collect_rollout(policy, noise)
        sampler.load_state_dict(sampler.state_dict())
        episodes = executor.run_episodes(policy, members, seeds)
        assert not executor.has_state_leak()
    return descriptor, executor, episodes


@pytest.mark.parametrize(
    ("overrides", "worker_count"),
    [
        ([COUNTING_ENV], 1),
        ([COUNTING_ENV], 2),
        ([COUNTING_ENV, "env.backend=vector"], 1),
        ([COUNTING_VECTOR_ENV], 1),
        pytest.param([COUNTING_ENV, "env.isolate=true"], 1, marks=pytest.mark.slow),
        pytest.param([COUNTING_VECTOR_ENV, "env.isolate=true"], 1, marks=pytest.mark.slow),
    ],
)
def test_step_counts_equal_those_of_the_env(overrides, worker_count):
    log_path = Path("steps.log").resolve()
    all_overrides = [*overrides, f"env.kwargs.log_path='{log_path}'"]
    descriptor, executor, _ = use_executor(all_overrides, worker_count)
    assert descriptor.probe_step_count + executor.step_count == read_step_count(log_path)
    assert 0 < descriptor.probe_step_count < 800


@pytest.mark.parametrize(
    "override",
    ["env=cartpole_v1", "env=acrobot", "env.id=vector_envs:StepCounter-v0"],
)
def test_max_steps_truncates_only_the_episodes_of_its_call(override):
    descriptor, policy = create_env_and_policy([override, "env.max_episode_steps=null"])
    members = np.zeros(9, np.int64)
    seeds = np.arange(9)
    with closing(create_executor(descriptor, worker_count=1)) as executor:
        capped_lengths = executor.run_episodes(policy, members, seeds, max_steps=3).lengths
        full_lengths = executor.run_episodes(policy, members, seeds).lengths
    assert full_lengths.max() > 3
    assert capped_lengths.tolist() == full_lengths.clip(max=3).tolist()


@pytest.mark.parametrize("episode_length", [7, 127, 128, 300])
@pytest.mark.parametrize("time_limit", ["null", 10_000])
def test_probe_measures_first_episode(episode_length, time_limit):
    settings = compose_settings(
        "env.id=awkward_envs:NoTimeLimit-v0",
        f"env.kwargs.episode_length={episode_length}",
        f"env.max_episode_steps={time_limit}",
    )
    assert open_env(settings.env).first_episode_length == episode_length


def test_compiled_env_steps_are_counted():
    descriptor, executor, episodes = use_executor(["env=cartpole_v1"], worker_count=1)
    assert descriptor.backend == "compiled"
    assert executor.step_count == ENV_COUNT * HORIZON + episodes.lengths.sum()
