"""Each env backend, compared with Gymnasium envs that the test steps directly."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from helpers import compose_settings

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.descriptor import open_env
from hybrid_search.rollouts.executors.factory import create_executor
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise
from hybrid_search.rollouts.types import RUNNING, TERMINATED, TRUNCATED
from hybrid_search.runtime.context import create_architecture

CARTPOLE_V1_TIME_LIMIT = 500
CARTPOLE_TRACK_LIMIT = 2.4


def create_env_and_policy(*overrides, member_count=2):
    """Return the descriptor of the configured env, and a population with random parameters."""
    settings = compose_settings("algo=ppo", *overrides)
    descriptor = open_env(settings.env)
    architecture = create_architecture(
        settings.network, descriptor, has_critic=True, seed=settings.seed
    )
    params = np.random.default_rng(0).normal(0, 0.1, (member_count, architecture.param_count))
    action_map = ActionTransform.from_space(descriptor.action_space).to_array()
    return descriptor, PolicyParams.create(architecture, np.float32(params), action_map, None)


def sample_noise(policy, env_count, horizon, seed=0):
    rng = np.random.default_rng(seed)
    return sample_exploration_noise(policy.architecture.action, (env_count, horizon), rng)


def create_zero_noise(policy, env_count, horizon):
    return np.zeros_like(sample_noise(policy, env_count, horizon))


def get_done_flag(*, terminated, truncated):
    if terminated:
        return TERMINATED
    return TRUNCATED if truncated else RUNNING


def test_compiled_cartpole_matches_gymnasium_at_every_step():
    descriptor, policy = create_env_and_policy(
        "env=cartpole_v1", "network.hidden=[]", member_count=3
    )
    # One member acts at random, one balances until the time limit, and one drifts off the track.
    policy.params[:, :5] = [[0, 0, 0, 0, 0], [10, 50, 900, 150, 0], [0, 0, 900, 150, 25]]
    executor = create_executor(descriptor, worker_count=1)
    sampler = executor.create_sampler(np.arange(3), seeds=np.array([1, 500, 900]), horizon=1)
    reference_env = gym.make("CartPole-v1").unwrapped
    observed_cases = set()
    sampler.collect_rollout(policy, sample_noise(policy, 3, horizon=0))  # Resets the envs.
    for step in range(1100):
        previous_state = sampler.state_dict()
        rollout = sampler.collect_rollout(policy, sample_noise(policy, 3, horizon=1, seed=step))
        for env_index in range(3):
            reference_env.reset()
            reference_env.state = previous_state["env_states"][env_index]
            action = int(rollout.actions[env_index, 0, 0])
            observation, reward, terminated, _, _ = reference_env.step(action)
            truncated = previous_state["episode_lengths"][env_index] + 1 == CARTPOLE_V1_TIME_LIMIT
            done_flag = get_done_flag(terminated=terminated, truncated=truncated)
            assert rollout.done_flags[env_index, 0] == done_flag
            assert rollout.rewards[env_index, 0] == reward
            if done_flag == RUNNING:
                env_state = sampler.state_dict()["env_states"][env_index]
                np.testing.assert_allclose(env_state, reference_env.state, rtol=1e-12, atol=1e-14)
            elif done_flag == TRUNCATED:
                final_observation = rollout.final_observations.features[env_index, 0]
                np.testing.assert_allclose(final_observation, observation, rtol=1e-6)
            is_off_track = abs(reference_env.state[0]) > CARTPOLE_TRACK_LIMIT
            observed_cases.add((done_flag, is_off_track))
    assert observed_cases >= {(TERMINATED, True), (TERMINATED, False), (TRUNCATED, False)}


def test_compiled_cartpole_initial_states_are_uniform_within_gymnasium_bounds():
    descriptor, policy = create_env_and_policy("env=cartpole")
    env_count = 5000
    executor = create_executor(descriptor, worker_count=1)
    members = np.zeros(env_count, np.int64)
    sampler = executor.create_sampler(members, seeds=np.arange(env_count), horizon=0)
    rollout = sampler.collect_rollout(policy, sample_noise(policy, env_count, horizon=0))
    initial_states = rollout.inputs.features[:, 0]
    quantiles = np.quantile(initial_states, [0, 0.25, 0.5, 0.75, 1], axis=0).T
    np.testing.assert_allclose(quantiles, [[-0.05, -0.025, 0, 0.025, 0.05]] * 4, atol=0.002)
    np.testing.assert_allclose(np.corrcoef(initial_states.T), np.eye(4), atol=0.05)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_compiled_episodes_match_noiseless_rollouts(thread_count, monkeypatch):
    monkeypatch.setattr("hybrid_search.rollouts.sharding.MIN_SECONDS_PER_THREAD", 1e-9)
    descriptor, policy = create_env_and_policy(
        "env=cartpole", "network=mlp", "network.hidden=[]", member_count=150
    )
    policy.params[:, 2:4] += 0.1
    members = np.arange(150)
    seeds = np.arange(150)
    with closing(create_executor(descriptor, thread_count)) as executor:
        sampler = executor.create_sampler(members, seeds, horizon=200)
        rollout = sampler.collect_rollout(policy, create_zero_noise(policy, 150, horizon=200))
        executor.run_episodes(policy, members, seeds)  # The first call always uses one thread.
        results = executor.run_episodes(policy, members, seeds, record_moments=True)

    expected_lengths = (rollout.done_flags != RUNNING).argmax(axis=1) + 1
    assert expected_lengths.min() < 20 < expected_lengths.max() == 200
    expected_sums = [
        rollout.inputs.features[env_index, :length].sum(axis=0, dtype=float)
        for env_index, length in enumerate(expected_lengths)
    ]
    np.testing.assert_array_equal(results.returns, expected_lengths)
    np.testing.assert_allclose(results.observation_moments[:, 0], expected_sums)


def test_compiled_sampler_replays_a_state_without_env_states():
    descriptor, policy = create_env_and_policy("env=cartpole_v1")
    members = np.arange(2)
    seeds = np.array([10, 500])
    executor = create_executor(descriptor, worker_count=1)
    original_sampler = executor.create_sampler(members, seeds, horizon=50)
    rollout = original_sampler.collect_rollout(policy, sample_noise(policy, 2, horizon=50))
    original_state = original_sampler.state_dict()
    episode_lengths = original_state["episode_lengths"]
    assert episode_lengths.all()
    action_logs = [
        rollout.actions[env_index, -length:] for env_index, length in enumerate(episode_lengths)
    ]
    replay_state = {
        "seeds": original_state["seeds"],
        "episode_lengths": episode_lengths,
        "actions": np.concatenate(action_logs),
        "features": rollout.inputs.features[:, -1].copy(),
    }

    restored_sampler = executor.create_sampler(members, seeds, horizon=50)
    restored_sampler.load_state_dict(replay_state)
    assert restored_sampler.has_restored_episodes
    np.testing.assert_equal(restored_sampler.state_dict(), original_state)

    # An env that does not reach its stored observation starts a new episode.
    replay_state["features"][1] += 1
    restored_sampler.load_state_dict(replay_state)
    assert not restored_sampler.has_restored_episodes
    assert restored_sampler.state_dict()["episode_lengths"].tolist() == [episode_lengths[0], 0]


def test_rollout_contains_no_reset_steps():
    descriptor, policy = create_env_and_policy("env.id=toy_envs:Sticky-v0")
    first_seeds = [10, 500]
    horizon = 200
    with closing(create_executor(descriptor, worker_count=1)) as executor:
        sampler = executor.create_sampler(np.arange(2), np.array(first_seeds), horizon)
        rollout = sampler.collect_rollout(policy, sample_noise(policy, 2, horizon))
    assert {TERMINATED, TRUNCATED} <= set(rollout.done_flags.ravel())

    for env_index, seed in enumerate(first_seeds):
        final_observations = iter(rollout.final_observations.features[env_index])
        needs_reset = True
        for step in range(horizon):
            if needs_reset:
                reference_env = gym.make("Sticky-v0")
                observation, _ = reference_env.reset(seed=seed)
                seed += 1
            np.testing.assert_array_equal(rollout.inputs.features[env_index, step], observation)
            action = rollout.actions[env_index, step].clip(-1, 1)
            observation, reward, terminated, truncated, _ = reference_env.step(action)
            done_flag = get_done_flag(terminated=terminated, truncated=truncated)
            assert rollout.rewards[env_index, step] == reward
            assert rollout.done_flags[env_index, step] == done_flag
            if done_flag == TRUNCATED:
                np.testing.assert_array_equal(next(final_observations), observation)
            needs_reset = terminated or truncated


def test_envpool_emits_no_warnings_about_its_spaces(recwarn):
    descriptor, policy = create_env_and_policy("env.id=Pendulum-v1", "env.backend=envpool")
    with closing(create_executor(descriptor, worker_count=1)) as executor:
        executor.run_episodes(policy, members=np.array([0]), seeds=np.array([0]))
    assert not recwarn.list


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_bipedal_walker_episode_depends_only_on_seed_and_policy(backend):
    descriptor, policy = create_env_and_policy(
        "env=bipedal_walker", f"env.backend={backend}", "env.max_episode_steps=60"
    )
    members = np.array([0, 1, 0])
    seeds = np.array([5, 5, 6])
    with closing(create_executor(descriptor, worker_count=1)) as executor:
        batch_results = executor.run_episodes(policy, members, seeds)
        reversed_returns = [
            executor.run_episodes(policy, members[[index]], seeds[[index]]).returns[0]
            for index in (2, 1, 0)
        ]
        sampler = executor.create_sampler(members[:1], seeds[:1], horizon=130)
        rollout = sampler.collect_rollout(policy, create_zero_noise(policy, 1, horizon=130))
    assert batch_results.returns.tolist() == reversed_returns[::-1]
    assert len(set(reversed_returns)) == 3

    # The sampler's second episode has seed 6, and no reset step separates it from the first.
    first_stop = batch_results.lengths[0]
    second_stop = first_stop + batch_results.lengths[2]
    done_steps = np.flatnonzero(rollout.done_flags[0] != RUNNING)
    assert done_steps[:2].tolist() == [first_stop - 1, second_stop - 1]
    second_return = rollout.rewards[0, first_stop:second_stop].sum()
    assert second_return == pytest.approx(batch_results.returns[2])
