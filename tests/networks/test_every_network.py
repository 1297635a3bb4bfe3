"""Each network with each algorithm and command, on an env with mixed spaces."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import rich_envs
from helpers import (
    create_context,
    get_small_overrides,
    mark_slow_except,
    needs_continuous_actions,
    read_run_output,
    run_plain_episodes,
    train_quickly,
)

from hybrid_search import cli, load_policy
from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.learners.ppo import sharded_step
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.trainer import Trainer

ENV_ID = "CompositeSpaces-v0"
GRU_HIDDEN_SIZE = 5
OVERRIDES_BY_NETWORK = {
    "linear": ["network=linear", "network.hidden=[]"],
    "cnn": ["network.encoder_dim=8"],
    "gru": ["network=gru", "network.encoder_dim=8", f"network.gru_hidden_size={GRU_HIDDEN_SIZE}"],
    "module": ["network.target=modules:ForEverything"],
}
BUILTIN_ALGORITHMS = [
    name
    for name, algorithm_class in ALGORITHMS.items()
    if "hybrid_search" in algorithm_class.__module__ and not needs_continuous_actions(name)
]
ALL_CASES = list(itertools.product(BUILTIN_ALGORITHMS, OVERRIDES_BY_NETWORK))
QUICK_CASES = [
    *itertools.product(["ppo"], OVERRIDES_BY_NETWORK),
    ("es_ppo", "module"),
    ("es_ppo", "cnn"),
    ("es", "gru"),
    ("adaptive_ppo", "gru"),
]


class PauseAfterIteration(Callback):
    def on_iteration_end(self, state, metrics):
        state.request_pause()


def train_network(algorithm, network, *overrides, run_dir=None):
    return train_quickly(
        algorithm,
        "gym",
        f"env.id=rich_envs:{ENV_ID}",
        *get_small_overrides(algorithm),
        *OVERRIDES_BY_NETWORK[network],
        "stop.max_iterations=4",
        *overrides,
        run_dir=run_dir,
    )


@pytest.mark.parametrize(("algorithm", "network"), mark_slow_except(QUICK_CASES, ALL_CASES))
def test_resume_is_exact_and_final_return_matches_a_plain_loop(algorithm, network, monkeypatch):
    uninterrupted_result = train_network(algorithm, network)
    original_train = Trainer.train

    def interrupt_after_one_iteration(trainer, callbacks, signals):
        original_train(trainer, [*callbacks, PauseAfterIteration()], signals)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train", interrupt_after_one_iteration)
        train_network(algorithm, network, run_dir="resumed")
    assert RunDirectory("resumed").read_checkpoint()["context"]["counters"]["iteration"] == 1
    train_network(algorithm, network, run_dir="resumed")
    assert read_run_output("resumed") == read_run_output(uninterrupted_result.folder)

    policy = load_policy(uninterrupted_result.folder, best=False)
    returns = run_plain_episodes(gym.make(ENV_ID), policy, sample_final_seeds(0, 3))
    assert uninterrupted_result.summary["final_return"] == pytest.approx(np.mean(returns))
    assert bool(policy.architecture.observation.images) == (network != "linear")


@pytest.mark.slow
@pytest.mark.parametrize("network", mark_slow_except(["module"], ["gru", "module"]))
def test_worker_count_does_not_change_the_result(network, monkeypatch):
    monkeypatch.setattr(sharded_step, "MIN_SHARD_MULTIPLICATIONS", 4)
    monkeypatch.setattr(sharded_step, "MIN_SHARD_SIZE", 4)
    overrides = ["algo.horizon=32", "algo.batch_size=64"]
    serial_result = train_network("es_ppo", network, *overrides, "workers=1")
    parallel_result = train_network("es_ppo", network, *overrides, "workers=2")
    assert read_run_output(serial_result.folder) == read_run_output(parallel_result.folder)


@pytest.mark.parametrize("network", ["gru", "module"])
def test_onnx_model_matches_the_policy_over_an_episode(network):
    result = train_network("ppo", network)
    cli.main(["export", str(result.folder), "policy.onnx"])
    session = onnxruntime.InferenceSession("policy.onnx")
    output_names = [output.name for output in session.get_outputs()]
    env = rich_envs.CompositeSpaces()
    observation, _ = env.reset(seed=1)
    inputs = {}
    if network == "gru":
        inputs["memory"] = np.zeros((1, GRU_HIDDEN_SIZE), np.float32)
    for _ in range(5):
        mask = np.array([*env.tool_mask, 1, 1, 0, 1], bool)
        features = gym.spaces.flatten(env.observation_space["state"], observation["state"])
        inputs["observation"] = np.float32([features])
        inputs["observation.camera"] = observation["camera"][None]
        inputs["observation.map"] = observation["map"][None]
        inputs["action_mask"] = mask[None]
        outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
        if network == "gru":
            inputs["memory"] = outputs["next_memory"]

        action = result.policy(observation, mask)
        tool, switches = action["tool"]
        np.testing.assert_allclose(outputs["action.force"][0], action["force"], rtol=1e-5)
        assert outputs["action.tool.0"][0] == tool
        assert outputs["action.tool.1"][0].tolist() == switches.tolist()
        observation, *_ = env.step(action)


def test_eval_and_play_commands_accept_env_overrides(capsys):
    run_dir = str(train_network("ppo", "gru", "env.eval_kwargs.reward_scale=2").folder)
    env = gym.make(ENV_ID, reward_scale=100)
    (expected_return,) = run_plain_episodes(env, load_policy(run_dir), sample_final_seeds(0, 1))
    cli.main(["eval", run_dir, "--episodes", "1", "env.kwargs.reward_scale=100"])
    cli.main(["play", run_dir, "env.kwargs.reward_scale=100", "--video", "episode.gif"])
    lines = capsys.readouterr().out.splitlines()
    return_lines = [line for line in lines if line.startswith("return")]
    assert len(return_lines) == 2
    for line in return_lines:
        printed_return = float(line.split()[1].strip(":").replace(",", ""))
        assert printed_return == pytest.approx(expected_return, abs=1)
    assert any(line.startswith("info at the last step: tool ") for line in lines)
    assert Path("episode.gif").stat().st_size

    invalid_overrides = {"algo.clip=0.1": "no effect", "env.id=CartPole-v1": "It takes"}
    for override, message in invalid_overrides.items():
        with pytest.raises(SystemExit, match="2"):
            cli.main(["eval", run_dir, override])
        assert message in capsys.readouterr().err


def test_batched_policy_keeps_a_hidden_state_for_each_row():
    run_dir = train_network("ppo", "gru", "optimizer.lr=0.1").folder
    env_count = 3
    envs = gym.make_vec(ENV_ID, env_count, "sync")
    batch_policy = load_policy(run_dir)
    row_policies = [load_policy(run_dir) for _ in range(env_count)]
    masks = np.ones((env_count, 7), bool)
    space = envs.observation_space
    space.seed(0)
    for step in range(4):
        observations = space.sample()
        actions = batch_policy.batch(observations, masks)
        assert envs.action_space.contains(actions)
        for row, observation in enumerate(gym.vector.utils.iterate(space, observations)):
            row_action = row_policies[row](observation, masks[row])
            assert row_action["force"].tolist() == actions["force"][row].tolist()
        if step == 1:
            batch_policy.reset(np.array([False, True, False]))
            row_policies[1].reset()
    with pytest.raises(ValueError, match="reset"):
        batch_policy(observation, masks[0])


def test_policy_and_its_copy_are_thread_safe():
    policy = train_quickly("es", "pendulum", "stop.max_iterations=1").policy
    observations = list(np.random.default_rng(0).normal(size=(2000, 3)))
    expected_actions = list(policy.batch(observations))
    policy(observations[0])  # This allocates buffers, which the copy must not share.
    with ThreadPoolExecutor(4) as executor:
        for shared_policy in (policy, copy.deepcopy(policy)):
            actions = list(executor.map(shared_policy, observations))
            np.testing.assert_equal(actions, expected_actions)


def test_stochastic_policy_uses_the_learned_std_and_the_mask():
    policy = train_network("ppo", "cnn", "network.initial_std=0.1").policy
    observation, _ = rich_envs.CompositeSpaces().reset(seed=0)
    sample_count = 2000
    observations = [observation] * sample_count
    masks = [[1, 0, 1, 1, 1, 0, 1]] * sample_count

    policy.reset(seed=3)
    actions = policy.batch(observations, masks, stochastic=True)
    np.testing.assert_allclose(actions["force"].std(0), np.exp(policy.log_std[0]), rtol=0.06)
    tools, switches = actions["tool"]
    assert set(tools) == {1, 3}
    assert switches[:, 1].all()

    policy.reset(seed=3)
    repeated_actions = policy.batch(observations, masks, stochastic=True)
    np.testing.assert_array_equal(repeated_actions["force"], actions["force"])

    es_policy = train_network("es", "linear").policy
    with pytest.raises(ValueError, match="standard deviations, and this policy has none"):
        es_policy.batch(observations, masks, stochastic=True)


@pytest.mark.parametrize("network", ["gru", "mlp"])
def test_only_a_gru_solves_cue_recall(network):
    result = train_quickly(
        "ppo",
        "gym",
        "env.id=rich_envs:CueRecall-v0",
        f"network={network}",
        "algo.horizon=16",
        "algo.num_envs=16",
        "algo.epochs=2",
        "optimizer.lr=0.01",
        "stop.max_iterations=20",
        "eval.final_episodes=100",
    )
    final_return = result.summary["final_return"]
    if network == "gru":
        assert final_return == 1
    else:
        assert abs(final_return) < 0.3


@pytest.mark.parametrize("tied_layer_count", [0, 1])
def test_input_gain_scales_only_the_first_layers(tied_layer_count):
    def sample_params_and_layout(input_gain):
        overrides = ["algo=ppo", "env=pendulum", f"network.tied_layers={tied_layer_count}"]
        with closing(create_context(*overrides, f"network.input_gain={input_gain}")) as context:
            return context.sample_initial_params()[0], context.architecture.layout

    expected_params, layout = sample_params_and_layout("null")
    first_layers = [layout.actor[0]] if tied_layer_count else [layout.actor[0], layout.critic[0]]
    for layer in first_layers:
        expected_params[layer.offset : layer.end] /= 2
    scaled_params, _ = sample_params_and_layout(0.5)
    np.testing.assert_array_equal(scaled_params, expected_params)
