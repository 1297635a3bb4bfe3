"""Vector envs in every autoreset mode, on NumPy and on torch."""

import dataclasses
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    PAPER_ALGORITHMS,
    compose_settings,
    create_context,
    get_small_overrides,
    read_run_output,
    read_training_output,
    run_plain_episodes,
    train_quickly,
)
from vector_envs import PendingAutoreset, StepCounter, TorchWrapper

from hybrid_search import cli, load_policy
from hybrid_search.analysis.tables import format_return
from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.descriptor import open_env
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.rollouts.executors.factory import create_executor
from hybrid_search.rollouts.policy_params import PolicyParams, sample_exploration_noise
from hybrid_search.rollouts.runners import vector_sampler
from hybrid_search.rollouts.types import RUNNING, TERMINATED, TRUNCATED
from hybrid_search.runtime.context import create_architecture

AUTORESET_MODES = ["NextStep", "SameStep", "Disabled"]
STEP_COUNTER_ENV = "env.id=vector_envs:StepCounter-v0"
# The episodes of its sub-envs last 2, 4 and 6 steps, and a step's reward is the step count.
STEP_COUNTER_RETURNS = [3, 10, 21]
SMALL_PPO = [*get_small_overrides("ppo"), "optimizer.schedule=null"]


def check_step_counter_transitions(rollout, env_index):
    """Check one sub-env's transitions against the dynamics of `StepCounter`."""
    episode_length = 2 + env_index % 3 * 2
    done_flag = TERMINATED if env_index % 2 else TRUNCATED
    _, all_step_counts, all_phases = rollout.inputs.features[env_index].T
    step_counts = all_step_counts[:-1]
    next_phases = (all_phases[:-1] + rollout.actions[env_index, :, 0] / 7) % 1
    is_last_step = step_counts == episode_length - 1

    expected_step_counts = (step_counts[0] + np.arange(len(step_counts))) % episode_length
    assert step_counts.tolist() == expected_step_counts.tolist()
    assert rollout.rewards[env_index].tolist() == (step_counts + 1).tolist()
    expected_done_flags = np.where(is_last_step, done_flag, RUNNING)
    assert rollout.done_flags[env_index].tolist() == expected_done_flags.tolist()
    np.testing.assert_allclose(all_phases[1:][~is_last_step], next_phases[~is_last_step], atol=1e-6)
    if done_flag == TRUNCATED:
        expected = [[env_index, episode_length, phase] for phase in next_phases[is_last_step]]
        final_features = rollout.final_observations.features[env_index, : is_last_step.sum()]
        np.testing.assert_allclose(final_features, expected, atol=1e-6)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_rollout_excludes_autoresets_and_keeps_final_observations(mode, library):
    env_count = 6
    horizon = 13
    overrides = [STEP_COUNTER_ENV, f"env.kwargs.mode={mode}", f"env.kwargs.library={library}"]
    with closing(create_context("algo=ppo", *overrides)) as context:
        policy = context.get_policy_params(context.sample_initial_params())
        sampler = context.create_rollout_sampler(1, env_count, horizon)
        noise = sample_exploration_noise(
            context.architecture.action, (env_count, horizon), context.rng.numpy
        )
        rollouts = [sampler.collect_rollout(policy, noise) for _ in range(3)]
    for rollout in rollouts:
        assert set(rollout.episode_returns) == set(STEP_COUNTER_RETURNS)
        assert {info["step_count"] for info in rollout.episode_infos} == {2, 4, 6}
        assert {info["step_count_sum"] for info in rollout.episode_infos} == {3, 10, 21}
        assert (rollout.discarded_steps > 0) == (mode == "NextStep")
        assert rollout.rewards.shape == (env_count, horizon)
        for env_index in range(env_count):
            check_step_counter_transitions(rollout, env_index)


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_evaluation_takes_equally_many_episodes_from_each_sub_env(mode, caplog):
    result = train_quickly("ppo", lambda: StepCounter(3, mode), *SMALL_PPO, "stop.max_iterations=1")
    assert result.summary["final_return"] == pytest.approx(np.mean(STEP_COUNTER_RETURNS))
    assert result.metrics[0]["eval_return"] == result.summary["final_return"]
    assert result.summary["info"]["step_count"] == 4
    assert result.summary["info"]["step_count_sum"] == pytest.approx(34 / 3)
    assert "1 of the vector env's sub-envs are stepped but not used" in caplog.text


def test_autoreset_pending_after_reset_is_not_a_transition():
    overrides = [*get_small_overrides("es"), "stop.max_iterations=3"]
    result = train_quickly("es", lambda: PendingAutoreset(3), *overrides)
    assert result.summary["repeatable"]
    assert max(row["population_max"] for row in result.metrics) == max(STEP_COUNTER_RETURNS)
    assert result.metrics[-1]["eval_return"] == pytest.approx(np.mean(STEP_COUNTER_RETURNS))


def test_env_steps_include_discarded_transitions_with_overshoot():
    training_env_count = 2
    transition_counts = []

    class CountingEnv(StepCounter):
        def step(self, actions):
            if self.num_envs == training_env_count:
                transition_counts.append((~self.needs_autoreset).sum())
            return super().step(actions)

    result = train_quickly(
        "ppo", CountingEnv, *SMALL_PPO, "stop.max_iterations=3", "stop.allow_overshoot=true"
    )
    assert result.summary["env_steps"] == sum(transition_counts) > 3 * 40


@pytest.mark.parametrize("algo", [*PAPER_ALGORITHMS, "adaptive_ppo", "pbt"])
def test_every_algorithm_trains_on_vector_entry_point(algo):
    overrides = [STEP_COUNTER_ENV, *get_small_overrides(algo), "stop.max_iterations=3"]
    summary = train_quickly(algo, "gym", *overrides).summary
    assert summary["backend"] == "vector"
    assert summary["repeatable"] is True
    assert summary["iterations"] == 3


@pytest.mark.parametrize(
    "env_overrides",
    [
        "env.id=CartPole-v1 env.backend=vector network=gru network.bptt_length=4",
        pytest.param("env.id=vector_envs:GlobalRngStepCounter-v0", marks=pytest.mark.slow),
        "env.id=Pendulum-v1 env.backend=envpool env.max_episode_steps=7 env.kwargs.version=1",
    ],
)
def test_resume_is_exact_after_env_is_reseeded(env_overrides, monkeypatch, capsys):
    monkeypatch.setattr(vector_sampler, "MIN_STEPS_BETWEEN_RESEEDS", 30)
    monkeypatch.setattr(vector_sampler, "MIN_EPISODES_BETWEEN_RESEEDS", 1)
    train_ppo = partial(train_quickly, "ppo", "gym", *env_overrides.split(), *SMALL_PPO)
    summary = train_ppo("stop.max_iterations=6", run_dir="uninterrupted").summary
    train_ppo("stop.max_iterations=3", run_dir="resumed")
    assert train_ppo("stop.max_iterations=6", run_dir="resumed").summary["repeatable"]
    assert read_training_output("resumed") == read_training_output("uninterrupted")

    cli.main(["eval", "uninterrupted", "--last", "--episodes", "3"])
    expected_text = format_return(summary["final_return"], summary["final_return_std"])
    assert expected_text in capsys.readouterr().out


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_masks_and_nested_spaces_give_same_return_as_single_env(mode):
    create_env = partial(gym.make, "rich_envs:CompositeSpaces-v0")
    create_vector_env = partial(gym.vector.SyncVectorEnv, [create_env] * 2, autoreset_mode=mode)
    overrides = ["network=cnn", *SMALL_PPO, "stop.max_iterations=2", "eval.final_episodes=4"]
    result = train_quickly("ppo", create_vector_env, *overrides)
    assert result.policy.architecture.action.is_masked
    last_policy = load_policy(result.folder, best=False)
    returns = run_plain_episodes(create_env(), last_policy, sample_final_seeds(0, 4))
    assert result.summary["final_return"] == pytest.approx(np.mean(returns))


def test_es_on_sync_vector_env_matches_es_on_single_envs():
    overrides = [*get_small_overrides("es"), "stop.max_iterations=3", "eval.final_episodes=4"]
    train_quickly("es", lambda: gym.make("Pendulum-v1"), *overrides, run_dir="single")
    train_quickly("es", lambda: gym.make_vec("Pendulum-v1", 1), *overrides, run_dir="vector")
    single_output = read_run_output("single")
    vector_output = read_run_output("vector")
    assert vector_output.metrics == single_output.metrics
    assert vector_output.policy_bytes == single_output.policy_bytes


def collect_result_arrays(descriptor, policy, members, noise):
    """Return all arrays of a rollout that follows a state round trip, and of whole episodes."""
    env_count, horizon, _ = noise.shape
    seeds = np.arange(env_count)
    hidden_size = policy.architecture.gru_hidden_size
    with closing(create_executor(descriptor, 1)) as executor:
        sampler = executor.create_sampler(members, seeds, horizon, hidden_size)
        sampler.collect_rollout(policy, noise)
        (local_sampler,) = executor._local_runner._samplers.values()
        assert local_sampler.envs.has_tensors == bool(descriptor.policy_device_type)
        sampler.load_state_dict(sampler.state_dict())
        assert sampler.has_restored_episodes
        rollout = sampler.collect_rollout(policy, noise)
        episodes = executor.run_episodes(policy, members, seeds, record_moments=True)
    return [
        *rollout.inputs,
        *rollout.final_observations,
        rollout.dist_params,
        rollout.actions,
        rollout.rewards,
        rollout.done_flags,
        episodes.returns,
        episodes.lengths,
        episodes.observation_moments,
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("env_id", "network"),
    [("Pendulum-v1", "gru"), ("PixelLocation-v0", "cnn"), ("MaskedChoice-v0", "mlp")],
)
def test_tensor_inference_matches_numpy_inference(env_id, network, device):
    def create_vector_env(num_envs):
        create_env = partial(gym.make, f"rich_envs:{env_id}", max_episode_steps=6)
        return TorchWrapper(gym.vector.SyncVectorEnv([create_env] * num_envs), device)

    settings = compose_settings("algo=ppo", "env.id=factory/make", f"network={network}")
    descriptor = open_env(settings.env, create_vector_env).with_network_layout(settings.network)
    architecture = create_architecture(
        settings.network, descriptor, has_critic=True, seed=settings.seed
    )
    rng = np.random.default_rng(0)
    params = np.float32(rng.normal(0, 0.1, (3, architecture.param_count)))
    action_map = ActionTransform.from_space(descriptor.action_space).to_array()
    policy = PolicyParams.create(architecture, params, action_map, observation_scaling=None)
    members = np.array([0, 0, 1, 2, 2])
    noise = sample_exploration_noise(descriptor.action_layout, (len(members), 9), rng)

    numpy_arrays = collect_result_arrays(descriptor, policy, members, noise)
    tensor_descriptor = dataclasses.replace(descriptor, policy_device_type=device)
    tensor_arrays = collect_result_arrays(tensor_descriptor, policy, members, noise)
    for actual, expected in zip(tensor_arrays, numpy_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_gymnasium_wrapper_is_replaced_by_its_vector_version():
    result = train_quickly(
        "es",
        "gym",
        STEP_COUNTER_ENV,
        "env.wrappers=[{name:ClipReward,kwargs:{max_reward:1}}]",
        *get_small_overrides("es"),
        "stop.max_iterations=1",
    )
    assert result.summary["final_return"] == (2 + 4 + 6) / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "expected_shape"),
    [
        ("Pong-v5", "{stack_num:2,img_height:40,img_width:42}", (2, 40, 42)),
        ("CartpoleBalance-v1", "{}", None),
    ],
)
def test_envpool_accepts_its_ids_kwargs_and_dict_observations(env_id, env_kwargs, expected_shape):
    result = train_quickly(
        "ppo",
        "gym",
        f"env.id={env_id}",
        f"+env.kwargs={env_kwargs}",
        "env.max_episode_steps=9",
        "env.backend=envpool",
        *SMALL_PPO,
        "stop.max_iterations=1",
    )
    assert result.policy.observation_space.shape == expected_shape
    assert result.summary["eval_steps"] == 2 * 9
    assert result.summary["repeatable"] is True


def create_env_with_undeclared_autoreset_mode():
    env = StepCounter(2, "SameStep")
    env.metadata = {}
    return env


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (lambda: StepCounter(2, "SameStep", final_obs=False), [], r"without info\['final_obs'\]"),
        (create_env_with_undeclared_autoreset_mode, [], "AutoresetMode.SAME_STEP"),
        (lambda: StepCounter(2), ["env.max_episode_steps=3"], "time limit in its factory"),
        (lambda: StepCounter(2), ["env.wrappers=[TimeAwareObservation]"], "wraps a single env"),
        (lambda: gym.wrappers.vector.NormalizeReward(StepCounter(2)), [], "NormalizeReward"),
        ("pendulum", ["env.backend=vector"], "no vector_entry_point"),
    ],
)
def test_vector_env_that_would_give_wrong_results_is_rejected(env, overrides, message):
    with pytest.raises(ConfigError, match=message):
        train_quickly("ppo", env, *overrides, *SMALL_PPO, "stop.max_iterations=1")


@pytest.mark.parametrize(
    ("worker_count", "kwarg", "expected"),
    [(1, "version=1", 1), (3, "version=1", 3), (1, "num_threads=2", 2)],
)
def test_envpool_threads_follow_workers(worker_count, kwarg, expected):
    overrides = ["env.id=Pendulum-v1", "env.backend=envpool", f"env.kwargs.{kwarg}"]
    descriptor = open_env(compose_settings(*overrides).env)
    with closing(create_executor(descriptor, worker_count)) as executor:
        executor.create_sampler(np.zeros(4, np.int64), np.arange(4), horizon=1)
        (envs,) = executor._local_runner._sampler_envs.values()
        assert envs._adapters[0].env._pool.config["num_threads"] == expected
