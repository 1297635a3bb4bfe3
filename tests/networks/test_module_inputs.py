"""A user's module receives Stable-Baselines3's inputs, and may contain dropout and batch norm."""

import gymnasium as gym
import modules
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import get_small_overrides, mark_slow_except, read_run_output, train_quickly
from input_envs import EPISODE_LENGTH, SampledObservations

import hybrid_search
from hybrid_search import load_policy
from hybrid_search.analysis.export import export_onnx
from hybrid_search.networks.user_module import FunctionalModule
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.trainer import Trainer

BATCH_NORM = ["env.id=input_envs:Pressures-v0", "network.target=modules:InputBatchNorm"]
TOKENS = ["env.id=input_envs:Tokens-v0", "network.target=modules:TokenTransformer"]
SHORT_RUN = [*get_small_overrides("ppo"), "stop.max_iterations=3"]


class PauseAfterIteration(Callback):
    def on_iteration_end(self, state, metrics):
        state.request_pause()


def train_on_space(space, *overrides):
    all_overrides = ["workers=1", "eval.final_episodes=1", *SHORT_RUN, *overrides]
    return hybrid_search.train("ppo", lambda: SampledObservations(space), all_overrides, quiet=True)


def get_module_tensors(policy):
    spec = policy.architecture.module
    params = torch.from_numpy(policy.parameters[0, : spec.param_count])
    return FunctionalModule(spec).split_params(params)


def assert_onnx_matches(policy, path):
    export_onnx(policy, path)
    session = onnxruntime.InferenceSession(path)
    space = policy.observation_space
    space.seed(0)
    observations = np.stack([space.sample() for _ in range(20)])
    is_flat = not policy.architecture.observation.images
    onnx_input = observations.reshape(20, -1).astype(np.float32) if is_flat else observations
    (actions,) = session.run(None, {"observation": onnx_input})
    np.testing.assert_array_equal(actions, policy.batch(observations))


@pytest.mark.parametrize(
    ("space", "convert"),
    [
        (gym.spaces.Box(0, 255, (8, 9, 3), np.uint8), lambda x: x.transpose(2, 0, 1) / 255),
        (gym.spaces.Box(0, 7, (12, 6, 7), np.uint8), lambda x: x),
        (gym.spaces.Box(0, 5000, (6, 7), np.int64), lambda x: x),
        (gym.spaces.Box(1e6, 1e6 + 1, (3,), np.float64), lambda x: x),
        (gym.spaces.Discrete(4), lambda x: np.eye(4)[x]),
    ],
    ids=["byte_image", "board", "token_grid", "floats", "discrete"],
)
def test_module_receives_what_stable_baselines3_would_give_it(space, convert):
    run_dir = train_on_space(space, "network.target=modules:Recorder").folder
    observation = space.sample()
    load_policy(run_dir)(observation)
    received = modules.Recorder.observations[-1].numpy()
    np.testing.assert_allclose(received, convert(observation)[None], rtol=2e-7)
    assert received.shape == (1, *convert(observation).shape)
    modules.Recorder.observations.clear()


def test_module_receives_standardized_inputs_on_request():
    space = gym.spaces.Box(1000, 1001, (3,))
    overrides = ["network.target=modules:Recorder", "network.input_scaling=per_channel"]
    train_on_space(space, *overrides).policy(space.high)
    np.testing.assert_allclose(modules.Recorder.observations[-1], 3**0.5, rtol=0.3)


@pytest.mark.parametrize(
    ("shape", "kwargs"),
    [
        ((8, 9, 2), "{channel_count:2}"),
        ((8, 9, 2), "{channel_count:2,channels_last:true}"),
        ((8, 9), "{channel_count:1}"),
    ],
)
def test_image_that_is_not_bytes_has_the_axes_that_the_module_accepts(shape, kwargs):
    space = gym.spaces.Box(0, 9, shape, np.int64)
    overrides = ["network.target=modules:Convolutional", f"network.kwargs={kwargs}"]
    result = train_on_space(space, *overrides, "optimizer.lr=1e-12", "algo.reuse_rollouts=null")
    assert max(abs(row["approx_kl"]) for row in RunDirectory(result.folder).read_metrics()) < 1e-6
    assert load_policy(result.folder)(space.sample()) in (0, 1)


def test_error_in_forward_names_the_channel_axis_setting():
    overrides = ["network.target=modules:Convolutional", "network.kwargs.channel_count=5"]
    with pytest.raises(RuntimeError, match=r"network\.channel_axis=first"):
        train_on_space(gym.spaces.Box(0, 1, (8, 9, 2)), *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [TOKENS, BATCH_NORM], ids=["tokens", "batch_norm"])
def test_module_with_dropout_learns(overrides):
    budget = ["algo.horizon=32", "algo.reuse_rollouts=null", "stop.max_iterations=24"]
    result = train_quickly("ppo", "gym", *overrides, *budget, "optimizer.lr=0.03", "algo.gamma=0.5")
    assert result.summary["final_return"] == EPISODE_LENGTH


@pytest.mark.parametrize("overrides", [TOKENS, BATCH_NORM], ids=["tokens", "batch_norm"])
def test_probability_ratios_are_one_while_the_weights_are_constant(overrides):
    constant_weights = ["optimizer.lr=1e-12", "algo.reuse_rollouts=null", "algo.clip=1e-5"]
    result = train_quickly("ppo", "gym", *overrides, *SHORT_RUN, *constant_weights)
    assert [row["clip_fraction"] for row in RunDirectory(result.folder).read_metrics()] == [0] * 3


@pytest.mark.parametrize("algorithm", mark_slow_except(["ppo", "es_ppo"], ["ppo", "es_ppo", "pbt"]))
def test_running_statistics_follow_the_data(algorithm):
    overrides = [*BATCH_NORM, *get_small_overrides(algorithm), "stop.max_iterations=4"]
    run_dir = train_quickly(algorithm, "gym", *overrides).folder
    tensors = get_module_tensors(load_policy(run_dir, best=False))
    assert tensors["norm.running_mean"][0] == pytest.approx(5020, abs=10)
    np.testing.assert_allclose(tensors["norm.running_var"].sqrt(), [16.3, 1000], rtol=0.4)


def test_evolution_strategies_do_not_perturb_running_statistics():
    overrides = [*BATCH_NORM, *get_small_overrides("es"), "stop.max_iterations=3"]
    run_dir = train_quickly("es", "gym", *overrides).folder
    tensors = get_module_tensors(load_policy(run_dir, best=False))
    assert tensors["norm.weight"].tolist() != [1, 1]
    assert tensors["norm.running_mean"].tolist() == [0, 0]
    assert tensors["norm.running_var"].tolist() == [1, 1]


@pytest.mark.parametrize("freeze", ["requires_grad", "eval", "no_grad"])
def test_frozen_batch_norm_keeps_its_statistics(freeze):
    result = train_quickly("ppo", "gym", *BATCH_NORM, *SHORT_RUN, f"network.kwargs.freeze={freeze}")
    assert "norm.running_mean" not in get_module_tensors(result.policy)
    assert result.policy.architecture.module.constants["norm.running_mean"].tolist() == [0, 0]


def test_run_with_batch_norm_resumes_exactly(monkeypatch):
    expected_output = read_run_output(train_quickly("ppo", "gym", *BATCH_NORM, *SHORT_RUN).folder)
    original_train = Trainer.train

    def interrupt_after_one_iteration(trainer, callbacks, signals):
        original_train(trainer, [*callbacks, PauseAfterIteration()], signals)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train", interrupt_after_one_iteration)
        train_quickly("ppo", "gym", *BATCH_NORM, *SHORT_RUN, run_dir="resumed")
    train_quickly("ppo", "gym", *BATCH_NORM, *SHORT_RUN, run_dir="resumed")
    assert read_run_output("resumed") == expected_output


@pytest.mark.slow
def test_run_with_batch_norm_does_not_depend_on_workers():
    overrides = [*BATCH_NORM, *get_small_overrides("es_ppo"), "stop.max_iterations=3"]
    results = [train_quickly("es_ppo", "gym", *overrides, f"workers={count}") for count in (1, 2)]
    assert read_run_output(results[0].folder) == read_run_output(results[1].folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        TOKENS,
        [*TOKENS, "env.kwargs.shape=[5,6]"],
        BATCH_NORM,
        ["env.id=input_envs:MixedUnits-v0"],
        ["env.id=input_envs:RareOffer-v0", "algo.horizon=256"],
    ],
    ids=["tokens", "token_grid", "batch_norm", "channels", "soft_clip"],
)
def test_onnx_model_matches_the_policy(overrides, tmp_path):
    run_dir = train_quickly("ppo", "gym", *SHORT_RUN, *overrides).folder
    assert_onnx_matches(load_policy(run_dir, best=False), tmp_path / "policy.onnx")
