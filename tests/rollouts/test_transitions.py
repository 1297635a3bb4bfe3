"""The recorded transitions of whole episodes, compared with a plain Gymnasium loop."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import compose_settings, create_context
from vector_envs import TorchWrapper

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.descriptor import open_env
from hybrid_search.es.episodes import run_episodes
from hybrid_search.rollouts.executors.factory import create_executor
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.runtime.context import create_architecture
from hybrid_search.runtime.step_budget import StepBudgetExhaustedError

TIME_LIMIT = 25
EPISODE_COUNT = 11
"""It exceeds the number of episodes that the Python and the compiled runner run at once."""
MEMBERS = np.arange(EPISODE_COUNT)
SEEDS = 7 * MEMBERS


def create_descriptor_and_policy(*overrides, factory=None):
    """Return an env, and a population of random policies."""
    settings = compose_settings("algo=es", *overrides)
    descriptor = open_env(settings.env, factory).with_network_layout(settings.network)
    architecture = create_architecture(settings.network, descriptor, has_critic=False, seed=0)
    params = np.random.default_rng(0).normal(0, 1, (EPISODE_COUNT, architecture.param_count))
    action_map = ActionTransform.from_space(descriptor.action_space).to_array()
    return descriptor, PolicyParams.create(architecture, np.float32(params), action_map, None)


def record_episodes(descriptor, policy, worker_count=1, max_steps=None):
    with closing(create_executor(descriptor, worker_count)) as executor:
        plain = executor.run_episodes(policy, MEMBERS, SEEDS, max_steps=max_steps)
        recorded = executor.run_episodes(
            policy, MEMBERS, SEEDS, record_transitions=True, max_steps=max_steps
        )
    assert not plain.segments
    np.testing.assert_array_equal(recorded.returns, plain.returns)
    assert [len(segment.rewards) for segment in recorded.segments] == plain.lengths.tolist()
    segment_returns = [segment.rewards.sum() for segment in recorded.segments]
    np.testing.assert_allclose(segment_returns, plain.returns, atol=1e-9)
    return recorded.segments


def assert_segments_match_env(segments, env, max_steps=None):
    """Replay each segment's actions in `env`, and compare every value that it returns."""
    assert len(segments) == EPISODE_COUNT
    for segment, seed in zip(segments, SEEDS, strict=True):
        observation, _ = env.reset(seed=int(seed))
        for step, action in enumerate(segment.actions):
            np.testing.assert_allclose(segment.inputs.features[step], observation, atol=1e-4)
            if isinstance(env.action_space, gym.spaces.Discrete):
                env_action = int(action[0])
            else:
                env_action = action * env.action_space.high
            observation, reward, terminated, truncated, _ = env.step(env_action)
            assert segment.rewards[step] == pytest.approx(reward, abs=1e-4)
            is_done = terminated or truncated or step + 1 == max_steps
            assert is_done == (step + 1 == len(segment.actions))
        assert segment.is_terminated == terminated
        assert len(segment.inputs.features) == len(segment.actions) + 1
        if not terminated:
            np.testing.assert_allclose(segment.inputs.features[-1], observation, atol=1e-4)


def create_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=TIME_LIMIT)


@pytest.mark.parametrize("max_steps", [None, 10])
@pytest.mark.parametrize(
    ("backend", "expected_backend"), [("gymnasium", "gymnasium"), ("auto", "compiled")]
)
def test_segments_match_gymnasium_at_terminations_and_time_limits(
    backend, expected_backend, max_steps
):
    descriptor, policy = create_descriptor_and_policy(
        "env=cartpole_v1", f"env.backend={backend}", f"env.max_episode_steps={TIME_LIMIT}"
    )
    assert descriptor.backend == expected_backend
    segments = record_episodes(descriptor, policy, max_steps=max_steps)
    assert {segment.is_terminated for segment in segments} == {True, False}
    # The compiled CartPole maps a seed to another initial state than Gymnasium's.
    create_env = descriptor.compiled_factory if expected_backend == "compiled" else create_cartpole
    assert_segments_match_env(segments, create_env(), max_steps or TIME_LIMIT)


@pytest.mark.parametrize("max_steps", [None, 10])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_vector_env_segments_match_gymnasium_in_every_autoreset_mode(mode, max_steps):
    def create_vector_env(num_envs):
        return gym.vector.SyncVectorEnv([create_cartpole] * num_envs, autoreset_mode=mode)

    descriptor, policy = create_descriptor_and_policy(
        "env.id=factory/make", factory=create_vector_env
    )
    segments = record_episodes(descriptor, policy, max_steps=max_steps)
    assert {segment.is_terminated for segment in segments} == {True, False}
    assert_segments_match_env(segments, create_cartpole(), max_steps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensor_env_segments_match_gymnasium(device):
    create_env = partial(gym.make, "Pendulum-v1", max_episode_steps=8)

    def create_vector_env(num_envs):
        return TorchWrapper(gym.vector.SyncVectorEnv([create_env] * num_envs), device)

    descriptor, policy = create_descriptor_and_policy(
        "env.id=factory/make", factory=create_vector_env
    )
    descriptor = replace(descriptor, policy_device_type=device)
    assert descriptor.is_gpu_resident
    assert_segments_match_env(record_episodes(descriptor, policy), create_env())


def test_continuous_actions_are_clipped_and_in_network_units():
    descriptor, policy = create_descriptor_and_policy("env=pendulum", "env.max_episode_steps=8")
    segments = record_episodes(descriptor, policy)
    assert max(np.abs(segment.actions).max() for segment in segments) == 1
    assert_segments_match_env(segments, gym.make("Pendulum-v1", max_episode_steps=8))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "gymnasium", "envpool"])
def test_segments_do_not_depend_on_workers(backend, monkeypatch):
    monkeypatch.setattr("hybrid_search.rollouts.sharding.MIN_SECONDS_PER_THREAD", 1e-9)
    descriptor, policy = create_descriptor_and_policy("env=cartpole_v1", f"env.backend={backend}")
    segments = record_episodes(descriptor, policy, max_steps=TIME_LIMIT)
    assert {segment.is_terminated for segment in segments} == {True, False}
    parallel_segments = record_episodes(descriptor, policy, worker_count=2, max_steps=TIME_LIMIT)
    np.testing.assert_equal(parallel_segments, segments)


@pytest.mark.parametrize(("max_env_steps", "is_exhausted"), [(250, False), (60, True)])
def test_every_counted_step_is_delivered_near_the_step_limit(max_env_steps, is_exhausted):
    overrides = ["algo=es", "env=cartpole_v1", f"stop.max_env_steps={max_env_steps}"]
    with closing(create_context(*overrides)) as context:
        population = context.sample_initial_params().repeat(EPISODE_COUNT, 1)
        context.step_budget.record_episode_length(1)  # The first batches are then too short.
        delivered = []
        run_population = partial(
            run_episodes, context, population, SEEDS, on_episode=delivered.append
        )
        if is_exhausted:
            with pytest.raises(StepBudgetExhaustedError):
                run_population()
        else:
            episodes = run_population()
            assert [len(segment.rewards) for segment in episodes.segments] == list(episodes.lengths)
            assert all(segment.is_terminated for segment in episodes.segments)
    assert sum(len(segment.rewards) for segment in delivered) == context.counters.env_steps > 0
