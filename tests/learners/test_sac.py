"""SAC's loss, its values on probe envs, and what users do with a SAC run."""

import math
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    compose_settings,
    create_context_from_settings,
    create_operators,
    get_small_overrides,
    mark_slow_except,
    read_training_output,
    run_plain_episodes,
    train_quickly,
)
from torch import distributions

import hybrid_search
from hybrid_search import cli, load_policy
from hybrid_search.errors import ConfigError
from hybrid_search.learners.sac import critic
from hybrid_search.learners.sac.loss import compute_critic_target, sample_squashed_gaussian
from hybrid_search.networks.torch_network import TorchNetwork, get_layer_weights
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.rollouts.normalization import normalize_features
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.inherited_scaling import compute_weight_factors

SMALL_SAC = get_small_overrides("sac")
STICKY_ENV = "env.id=toy_envs:Sticky-v0"
PROBE_OVERRIDES = [
    "algo=sac",
    "env.id=continuous_envs:ContinuousProbe-v0",
    "workers=1",
    "network.hidden=[16]",
    "algo.critic_hidden=[32]",
    "algo.batch_size=64",
    "algo.gamma=0.5",
    "algo.tau=0.1",
    "algo.horizon=50",
    "algo.learning_starts=100",
    "algo.updates_per_step=1",
    "algo.initial_temperature=1e-4",
    "algo.normalize_observations=false",
    "optimizer.lr=0.01",
]
PROBE_ITERATION_COUNT = 14
SCALAR_CRITIC = ["algo.atom_count=null", "algo.normalize_rewards=false", "algo.n_step=1"]
for_both_critics = pytest.mark.parametrize(
    "critic_overrides", [SCALAR_CRITIC, []], ids=["scalar", "categorical"]
)


def train_sac(*overrides, run_dir=None):
    return train_quickly("sac", "gym", *SMALL_SAC, *overrides, run_dir=run_dir)


def train_and_compute_q_values(observations, *overrides):
    """Train on the probe, and return the values of the action 0.5 in the env's reward units."""
    settings = compose_settings(*PROBE_OVERRIDES, *overrides)
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        learner = operators.create_sac_learner(settings.algo)
        params = operators.initial_parameters()
        for index in range(PROBE_ITERATION_COUNT):
            params = learner.train(params, progress=index / PROBE_ITERATION_COUNT)
    layout = critic.CriticLayout.from_settings(settings.algo, context.architecture)
    features = torch.tensor(observations, dtype=torch.float32)
    outputs = critic.compute_critic_outputs(
        layout, learner.optimizer.state.critics.params, features, torch.zeros(len(features), 1)
    )
    return (learner.reward_scale * critic.compute_q_values(layout, outputs).mean(0)).tolist()


def test_log_prob_equals_that_of_torch_distributions():
    mean, log_std, noise = torch.randn(3, 50, 4, generator=torch.Generator().manual_seed(0)) / 2
    actions, log_prob = sample_squashed_gaussian(mean, log_std, noise)
    expected = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, expected.log_prob(actions).sum(-1), atol=1e-3, rtol=0)


def test_categorical_target_shifts_the_lower_distribution_within_the_atoms():
    layout = critic.CriticLayout(
        trunk_param_count=0, layers=(), has_layer_norm=False, is_categorical=True
    )
    # The atoms are -5, 0 and 5. The lower critic predicts 0 or 5, and the other predicts 5.
    lower, higher = torch.tensor([[0, 0.5, 0.5], [0, 0, 1]]).log()
    next_outputs = torch.stack([torch.stack([lower, higher])] * 2 + [torch.stack([higher, lower])])
    target = compute_critic_target(
        layout,
        next_outputs.transpose(0, 1),
        soft_rewards=torch.tensor([-1.0, -4.0, 3.0]),
        discounts=torch.tensor([0.5, 0.0, 1.0]),
    )
    expected = torch.tensor([[0.1, 0.75, 0.15], [0.8, 0.2, 0], [0, 0.2, 0.8]])
    torch.testing.assert_close(target, expected)


@for_both_critics
def test_value_discounts_terminal_reward(critic_overrides):
    observations = [[0, 1], [1, 1], [2, 1]]
    values = train_and_compute_q_values(observations, "env.kwargs.length=3", *critic_overrides)
    assert values == pytest.approx([0.25, 0.5, 1], abs=0.04)


@for_both_critics
@pytest.mark.parametrize(
    ("episode_length", "expected_value"),
    [pytest.param(9, 2, id="truncation"), pytest.param(2, 1.5, id="termination at the time limit")],
)
def test_only_truncation_is_bootstrapped(episode_length, expected_value, critic_overrides):
    overrides = ["env.kwargs.reward=constant", f"env.kwargs.length={episode_length}"]
    # A truncated episode's last observation must be one that the critics are trained on.
    overrides += ["env.max_episode_steps=2", f"env.kwargs.hide_time={episode_length > 2}"]
    values = train_and_compute_q_values([[0, 1]], *overrides, *critic_overrides)
    assert values == pytest.approx([expected_value], abs=0.05)


def test_actor_finds_the_best_action_and_the_temperature_the_target_entropy():
    overrides = [
        "env.kwargs.reward=match",
        "algo.initial_temperature=0.1",
        "stop.max_iterations=30",
    ]
    result = train_quickly("sac", "gym", *PROBE_OVERRIDES[1:], *overrides, "compile=true")
    actions = [result.policy(np.float32([0, cue]))[0] for cue in (-1, 1)]
    assert actions == pytest.approx([0.25, 0.75], abs=0.03)
    assert result.metrics[-1]["entropy"] == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize("hidden", ["[]", "[20,9]"])
@pytest.mark.parametrize(
    "env_override",
    [STICKY_ENV, "env.id=hybrid_search.tasks:UWall-v0", "env.id=continuous_envs:TensorSticky-v0"],
    ids=["python", "compiled", "tensor"],
)
def test_envs_receive_the_samples_that_the_loss_assumes(env_override, hidden):
    settings = compose_settings("algo=sac", env_override, "workers=1", f"network.hidden={hidden}")
    rng = np.random.default_rng(0)
    with closing(create_context_from_settings(settings)) as context:
        architecture = context.architecture
        params = torch.from_numpy(rng.normal(0, 0.3, (2, architecture.param_count))).float()
        params[1, architecture.log_std_bias_slice] = torch.tensor([-30, 10])  # Both are clamped.
        noise = rng.standard_normal((4, 10, 2), np.float32)
        policy = context.get_policy_params(params)
        rollout = context.create_rollout_sampler(2, 2, 10).collect_rollout(policy, noise)
    features = normalize_features(np.asarray(rollout.inputs.features)[:, :-1], policy)
    mean, log_std = TorchNetwork(architecture).compute_gaussian_params(
        get_layer_weights(architecture, params), torch.from_numpy(features).reshape(2, 20, -1)
    )
    expected, _ = sample_squashed_gaussian(mean, log_std, torch.from_numpy(noise).view(2, 20, 2))
    np.testing.assert_allclose(rollout.actions, expected.view(4, 10, 2), atol=1e-4)


OVERRIDES_BY_NETWORK = {
    "mlp": [STICKY_ENV, "compile=true"],
    "cnn": [
        "env.id=continuous_envs:ContinuousComposite-v0",
        "network=cnn",
        "network.encoder_dim=8",
    ],
    "module": [
        "env.id=continuous_envs:ContinuousComposite-v0",
        "network.target=modules:ForEverything",
    ],
    "batch_norm": [STICKY_ENV, "network.target=modules:InputBatchNorm"],
}


@pytest.mark.parametrize("network", mark_slow_except(["mlp", "module"], list(OVERRIDES_BY_NETWORK)))
def test_resume_is_exact_after_the_buffer_wraps_around(network):
    overrides = [*OVERRIDES_BY_NETWORK[network], "algo.buffer_size=100", "optimizer.schedule=null"]
    uninterrupted = train_sac(*overrides, "stop.max_iterations=7")
    for iteration_count in (4, 7):
        train_sac(*overrides, f"stop.max_iterations={iteration_count}", run_dir="extended")
    assert read_training_output("extended") == read_training_output(uninterrupted.folder)

    (archived_directory,) = RunDirectory("extended").list_archived_results()
    archived_buffer = archived_directory.read_checkpoint()["operators"]["learner.0"]["buffer"]
    assert sum(len(chunk.read_array()) for chunk in archived_buffer["chunks"].values()) >= 90

    policy = load_policy(uninterrupted.folder, best=False)
    returns = run_plain_episodes(policy.create_env(), policy, sample_final_seeds(0, 3))
    assert uninterrupted.summary["final_return"] == pytest.approx(np.mean(returns))


@pytest.mark.parametrize("network", mark_slow_except(["cnn"], ["cnn", "module", "batch_norm"]))
def test_actor_and_critics_each_train_their_own_trunk(network):
    settings = compose_settings("algo=sac", *SMALL_SAC, *OVERRIDES_BY_NETWORK[network], "workers=1")
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        learner = operators.create_sac_learner(settings.algo)
        trunk = slice(0, context.architecture.layout.actor[0].offset)
        critic_params = learner.optimizer.state.critics.params
        initial_params = operators.initial_parameters()
        initial_critic_trunk = critic_params[0, trunk].clone()
        params = learner.train(initial_params, iterations=2)
    assert (params[0, trunk] != initial_params[0, trunk]).float().mean() > 0.3
    assert (critic_params[0, trunk] != initial_critic_trunk).float().mean() > 0.3


def test_saved_policy_samples_with_its_state_dependent_noise_and_exports_its_mode():
    result = train_sac(STICKY_ENV, "stop.max_iterations=4", "optimizer.lr=0.03")
    policy = load_policy(result.folder, best=False)
    observations = np.float32([[-2, 1], [3, 0.5]])
    params = torch.from_numpy(RunDirectory(result.folder).read_checkpoint()["params"])
    features = torch.from_numpy(normalize_features(observations, policy.policy_params))
    (mean,), (log_std,) = TorchNetwork(policy.architecture).compute_gaussian_params(
        get_layer_weights(policy.architecture, params), features[None]
    )
    assert not torch.allclose(log_std[0], log_std[1], atol=0.05)

    policy.reset(seed=0)
    samples = policy.batch(np.tile(observations, (2000, 1)), stochastic=True).reshape(-1, 2, 2)
    np.testing.assert_allclose(np.arctanh(samples).std(0), log_std.exp(), rtol=0.06)
    np.testing.assert_allclose(policy.batch(observations), mean.tanh(), atol=1e-5)

    cli.main(["export", str(result.folder), "policy.onnx", "--last"])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(
        None, {"observation": observations}
    )
    np.testing.assert_allclose(actions, mean.tanh(), atol=1e-5)


def test_warm_start_keeps_the_policy_until_the_critics_have_caught_up():
    source = train_sac(STICKY_ENV, "stop.max_iterations=3")
    overrides = [STICKY_ENV, f"init_from={source.folder}", "init_from_best=false"]
    overrides += ["algo.learning_starts=40", "optimizer.schedule=null"]
    source_policy = load_policy(source.folder, best=False)
    for iteration_count, is_unchanged in ((2, True), (3, False)):
        result = train_sac(*overrides, f"stop.max_iterations={iteration_count}", run_dir="run")
        policy = load_policy("run", best=False)
        assert "value_loss" in result.metrics[-1]
        assert policy.is_equivalent_to(source_policy) == is_unchanged
        assert np.array_equal(policy.log_std, source_policy.log_std) == is_unchanged


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("sac", "ppo"), ("ppo", "sac"), ("sac", "es")])
def test_policy_moves_between_sac_and_other_algorithms(first, second):
    overrides = [STICKY_ENV, "stop.max_iterations=2", "network.squash=true"]
    source = train_quickly(first, "gym", *get_small_overrides(first), *overrides)
    overrides += [f"init_from={source.folder}", "init_from_best=false", "optimizer.lr=1e-12"]
    result = train_quickly(second, "gym", *get_small_overrides(second), *overrides)
    assert result.summary["final_return"] == pytest.approx(source.summary["final_return"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=CartPole-v1", r"action space is Discrete\(2\). Use algo=ppo"),
        ("env.id=toy_envs:ConfigurableSpaces-v0 env.kwargs.action=unbounded", "finite bounds"),
        ("env.id=toy_envs:ConfigurableSpaces-v0 env.kwargs.action=mixed", "needs Box actions"),
        (f"{STICKY_ENV} network=gru", "cannot train the GRU"),
        (f"{STICKY_ENV} network.initial_std=8", "Use at most 7"),
        (f"{STICKY_ENV} algo.learning_starts=500 stop.max_env_steps=500", "after 508 steps"),
        (f"{STICKY_ENV} network.squash=false", "needs network.squash=true"),
        (f"{STICKY_ENV} network.critic_width=64", "algo.critic_hidden defines the critics"),
        (f"{STICKY_ENV} algo.normalize_rewards=false", "algo.atom_count=null"),
        (f"{STICKY_ENV} algo.critic_hidden=[1e6,1e6]", r"algo.critic_hidden=.* GiB"),
        (f"{STICKY_ENV} algo.batch_size=1e10", r"algo.batch_size=.* GiB"),
        (
            "env.id=continuous_envs:WideProbe-v0 env.kwargs.feature_count=10000 "
            "algo.buffer_size=1e9 stop.max_env_steps=1e9",
            r"algo.buffer_size=.* GiB",
        ),
    ],
)
def test_unsuitable_run_is_refused_with_its_cause(overrides, message):
    with pytest.raises(ConfigError, match=message):
        train_sac(*overrides.split())


@pytest.mark.parametrize("network", ["mlp", "cnn"])
def test_rescaled_inputs_leave_the_critics_values_unchanged(network):
    overrides = [*SMALL_SAC, *OVERRIDES_BY_NETWORK[network], "workers=1", "compile=false"]
    settings = compose_settings("algo=sac", *overrides)
    rng = np.random.default_rng(0)
    with closing(create_context_from_settings(settings)) as context:
        operators = create_operators(context, settings)
        learner = operators.create_sac_learner(settings.algo)
        learner.train(operators.initial_parameters())
    layout = context.architecture.observation
    backend = learner.optimizer._backend
    state = learner.optimizer.state
    batch = learner.buffer.sample_transitions((5,), 1, 0.9, rng)

    def run_critics(scaling):
        features = (batch.features - scaling[0, : layout.feature_dim]) * scaling[
            1, : layout.feature_dim
        ]
        tensors = [torch.from_numpy(array.copy()) for array in batch._replace(features=features)]
        minibatch = backend.create_minibatch(tensors, torch.from_numpy(scaling))
        return [
            backend._run_critics(params, minibatch.observations, minibatch.actions)
            for params in (state.critics.params, state.target_critics)
        ]

    scaling = context.observation_stats.scaling.copy()
    expected_outputs = run_critics(scaling)
    input_factors = np.float32(2 ** rng.integers(1, 4, layout.stats_dim))
    scaling[1] /= input_factors
    assert not torch.allclose(run_critics(scaling)[0], expected_outputs[0])
    weight_factors = compute_weight_factors(context.architecture, input_factors)
    operators.scale_input_weights(torch.from_numpy(weight_factors))
    torch.testing.assert_close(run_critics(scaling), expected_outputs)


def test_short_rollouts_share_an_iteration_and_end_at_the_budget():
    result = train_sac(STICKY_ENV, "algo.horizon=1", "algo.num_envs=1", "stop.max_env_steps=150")
    assert [row["env_steps"] for row in result.metrics] == [64, 128, 150]


def test_tuning_never_shortens_runs_to_their_warmup():
    overrides = ["algo.learning_starts=1000", "hydra.sweeper.max_env_steps=3e4"]
    with pytest.raises(ConfigError, match="runs of 4,000 training steps"):
        hybrid_search.tune("sac", "toy_envs:Sticky-v0", overrides)


def test_buffer_takes_memory_only_for_the_steps_of_the_budget():
    overrides = ["env.id=continuous_envs:WideProbe-v0", "env.kwargs.feature_count=10000"]
    result = train_sac(*overrides, "algo.buffer_size=1e8", "stop.max_env_steps=80")
    assert math.isfinite(result.metrics[-1]["value_loss"])
