"""The batched PPO update, in torch and in the kernel, against a plain reference for one member."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import compose_settings
from ppo_reference import ReferenceNetwork, open_optimizer, run_reference_update
from toy_envs import ACTION_SPACES

from hybrid_search._kernels.ppo_mlp.epochs import (
    compute_values,
    precompile_mlp_kernels,
    run_ppo_epochs,
)
from hybrid_search._kernels.ppo_mlp.workspace import NetworkPart, Workspace
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.descriptor import open_env
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.learners.ppo.batch import Batch
from hybrid_search.learners.ppo.loss import compute_clipped_surrogate
from hybrid_search.networks.layout import Architecture
from hybrid_search.runtime.context import create_architecture

UPDATE_COUNT = 2
# Adam would hide a gradient of the wrong magnitude, so several tests use plain SGD.
PLAIN_SGD = ["optimizer=sgd", "optimizer.lr=0.1"]


def create_mlp(space, hidden, activation, *, feature_dim=3, squash=True, **options):
    layout = ActionLayout.from_space(space)
    observation = ObservationLayout(feature_dim)
    return Architecture(observation, layout, hidden, activation, squash, has_critic=True, **options)


def create_default_architecture(settings):
    return create_architecture(settings.network, open_env(settings.env), has_critic=True, seed=0)


def create_problem(architecture, member_count, sample_count):
    """Return random parameters, and a random batch in which some ratios are clipped."""
    torch.manual_seed(0)
    layout = architecture.action
    shape = (member_count, sample_count)
    parameters = 0.2 * torch.randn(member_count, architecture.param_count)
    features = torch.randn(*shape, architecture.observation.feature_dim)
    actions = torch.randn(*shape, layout.size)
    if not layout.continuous_dim:
        category_sizes = torch.tensor(layout.category_sizes or [2] * layout.size)
        actions = (torch.rand_like(actions) * category_sizes).floor()
    old_log_prob = torch.zeros(shape)
    for member in range(member_count):
        network = ReferenceNetwork(architecture, parameters[member])
        log_prob, _ = network.evaluate_actions(features[member], actions[member])
        old_log_prob[member] = log_prob.detach()
    old_log_prob += 0.2 * torch.randn(shape)
    advantages, returns = torch.randn(*shape, 2).unbind(-1)
    batch = Batch(
        features=features,
        actions=actions,
        masks=torch.zeros(*shape, 0),
        hidden_state=torch.zeros(*shape, 0),
        log_probability=old_log_prob,
        advantages=advantages,
        returns=returns,
        values=torch.zeros(shape),
        episode_continues=torch.zeros(shape),
        image_index=torch.zeros(shape),
    )
    return parameters, batch


def run_updates(architecture, settings, parameters, batch, *, use_kernel, thread_count=2):
    """Return the parameters after `UPDATE_COUNT` updates, and each update's statistics."""
    rng = np.random.default_rng(0)
    packed_batch = batch.pack().to(settings.device)
    with open_optimizer(
        architecture, settings, parameters, use_kernel=use_kernel, thread_count=thread_count
    ) as optimizer:
        assert optimizer.is_compiled == (use_kernel and settings.device == "cpu")
        statistics = [
            optimizer.update(packed_batch, None, settings.optimizer.lr, rng)
            for _ in range(UPDATE_COUNT)
        ]
    return optimizer.parameters.cpu(), statistics


def assert_update_matches_reference(architecture, settings, *, use_kernel):
    member_count = 3
    sample_count = settings.algo.horizon
    parameters, batch = create_problem(architecture, member_count, sample_count)
    actual, _ = run_updates(architecture, settings, parameters, batch, use_kernel=use_kernel)

    rng = np.random.default_rng(0)
    indices = np.tile(np.arange(sample_count), (member_count, 1))
    epoch_count = UPDATE_COUNT * settings.algo.epochs
    permutations = np.stack([rng.permuted(indices, axis=1) for _ in range(epoch_count)], 1)
    for member in range(member_count):
        member_batch = Batch._make(field[member] for field in batch)
        expected = run_reference_update(
            architecture, settings, parameters[member], member_batch, permutations[member]
        )
        assert (expected - parameters[member]).abs().max() > 1e-3
        torch.testing.assert_close(actual[member], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("device", "use_kernel"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.cuda)],
)
@pytest.mark.parametrize(
    ("space_name", "activation", "tied_layers", "overrides"),
    [
        ("multi_binary", "relu", 1, ["optimizer=adam"]),
        ("asymmetric", "tanh", 0, ["optimizer=adam", "algo.max_grad_norm=0.5"]),
        ("discrete", "elu", 2, ["optimizer=sgd", "optimizer.momentum=0.9"]),
        ("multi_discrete", "silu", 0, ["optimizer=rmsprop", "algo.value_coef=0.5"]),
    ],
)
def test_batched_update_matches_torch_nn_and_torch_optim(
    space_name, activation, tied_layers, overrides, device, use_kernel
):
    settings = compose_settings(
        "algo=ppo",
        f"device={device}",
        "algo.horizon=20",
        "algo.batch_size=8",  # The last minibatch is short.
        "algo.entropy_coef=0.1",
        "optimizer.lr=3e-3",
        *overrides,
    )
    architecture = create_mlp(
        ACTION_SPACES[space_name], (6, 5), activation, tied_layers=tied_layers
    )
    assert_update_matches_reference(architecture, settings, use_kernel=use_kernel)


def test_kernel_matches_reference_with_other_loss_coefficients():
    settings = compose_settings(
        "algo=ppo", "algo.horizon=70", "algo.entropy_coef=0.05", "algo.clip=0.1"
    )
    architecture = create_default_architecture(settings)
    assert_update_matches_reference(architecture, settings, use_kernel=True)


def test_kernel_matches_reference_with_gaussian_policy_and_gradient_clipping():
    overrides = ["algo.horizon=20", "algo.num_envs=1", "algo.batch_size=8", "algo.epochs=2"]
    overrides += [*PLAIN_SGD, "algo.max_grad_norm=0.3", "algo.entropy_coef=0.1"]
    settings = compose_settings("algo=ppo", "env=pendulum", *overrides)
    architecture = create_mlp(ACTION_SPACES["asymmetric"], (6, 5), "tanh")
    assert_update_matches_reference(architecture, settings, use_kernel=True)


@pytest.mark.parametrize(("use_kernel", "tied_layers"), [(False, 1), (True, 1), (True, 0)])
def test_wide_critic_and_bounds_penalty_match_reference(use_kernel, tied_layers):
    space = spaces.Box(np.float32([-2, 0, -1e30, 3]), np.float32([2, np.inf, 1e30, 4]))
    architecture = create_mlp(
        space,
        (330, 5),
        "relu",
        squash=False,
        tied_layers=tied_layers,
        critic_width=20,
        critic_activation="tanh",
    )
    assert architecture.action.unbounded_indices == (1, 2)
    critic_sizes = [layer.output_size for layer in architecture.layout.critic]
    assert critic_sizes == [330, 20, 1][tied_layers:]

    overrides = ["algo=ppo", "env=pendulum", "algo.horizon=20", "algo.num_envs=1", *PLAIN_SGD]
    with_penalty = compose_settings(*overrides, "algo.bound_coef=50.0")
    without_penalty = compose_settings(*overrides, "algo.bound_coef=null")
    parameters, batch = create_problem(architecture, 3, 20)
    batch.features.mul_(3)
    penalized, _ = run_updates(architecture, with_penalty, parameters, batch, use_kernel=use_kernel)
    unpenalized, _ = run_updates(
        architecture, without_penalty, parameters, batch, use_kernel=use_kernel
    )
    assert not torch.allclose(penalized, unpenalized, atol=1e-3)
    assert_update_matches_reference(architecture, with_penalty, use_kernel=use_kernel)


def sample_architecture_and_settings(seed):
    """Sample sizes below and above those of the kernel's vectors, tiles and blocks."""
    rng = np.random.default_rng(seed)
    hidden = tuple(rng.choice([1, 5, 16, 33, 70, 330], rng.integers(4)).tolist())
    space_name = ("multi_binary", "asymmetric", "discrete", "multi_discrete")[seed % 4]
    feature_dim = int(rng.choice([1, 15, 16, 40, 400]))
    activation = str(rng.choice(["tanh", "elu", "silu"]))
    tied_layers = int(rng.integers(len(hidden) + 1))
    architecture = create_mlp(
        ACTION_SPACES[space_name],
        hidden,
        activation,
        feature_dim=feature_dim,
        squash=seed % 3 != 0,
        tied_layers=tied_layers if seed % 3 == 1 else 0,
    )
    settings = compose_settings(
        "algo=ppo",
        f"algo.horizon={rng.integers(40, 300)}",
        f"algo.batch_size={rng.choice([7, 32, 65, 200])}",
        f"algo.max_grad_norm={0.5 + seed % 5}",
        "algo.epochs=1",
        "algo.entropy_coef=0.1",
        "algo.clip=10",
        "optimizer=sgd",
        "optimizer.lr=0.01",
    )
    return architecture, settings


@pytest.mark.parametrize("seed", range(24))
def test_kernel_matches_reference_on_random_shapes(seed):
    architecture, settings = sample_architecture_and_settings(seed)
    assert_update_matches_reference(architecture, settings, use_kernel=True)


@pytest.mark.parametrize("seed", range(12))
def test_kernel_values_match_reference_critic(seed):
    architecture, settings = sample_architecture_and_settings(seed)
    parameters, batch = create_problem(architecture, 2, settings.algo.horizon)
    with open_optimizer(
        architecture, settings, parameters, use_kernel=True, thread_count=2
    ) as optimizer:
        values = optimizer.compute_values(batch.features.numpy())
    with torch.no_grad():
        expected = ReferenceNetwork(architecture, parameters[1]).compute_values(batch.features[1])
    np.testing.assert_allclose(values[1], expected, rtol=1e-4, atol=1e-4)


def test_precompiled_kernels_serve_every_shape():
    precompile_mlp_kernels()
    for seed in range(4):
        architecture, settings = sample_architecture_and_settings(seed)
        parameters, batch = create_problem(architecture, 1, settings.algo.horizon)
        with open_optimizer(architecture, settings, parameters, use_kernel=True) as optimizer:
            optimizer.compute_values(batch.features.numpy())
            optimizer.update(batch.pack(), None, 0.01, np.random.default_rng(0))
    assert len(run_ppo_epochs.signatures) == 1
    assert len(compute_values.signatures) == 1


@pytest.mark.parametrize("member_count", [1, 3])
@pytest.mark.parametrize("seed", [0, 1, 2, 5, 11])
def test_thread_count_does_not_change_result(seed, member_count):
    architecture, settings = sample_architecture_and_settings(seed)
    parameters, batch = create_problem(architecture, member_count, settings.algo.horizon)
    serial_parameters, serial_statistics = run_updates(
        architecture, settings, parameters, batch, use_kernel=True, thread_count=1
    )
    parallel_parameters, parallel_statistics = run_updates(
        architecture, settings, parameters, batch, use_kernel=True, thread_count=2
    )
    assert torch.equal(serial_parameters, parallel_parameters)
    assert np.array_equal(serial_statistics, parallel_statistics)


@pytest.mark.parametrize("failing_part", [NetworkPart.ACTOR, NetworkPart.CRITIC])
def test_error_on_one_thread_releases_other_thread_from_barrier(failing_part, monkeypatch):
    run_epochs = Workspace.run_epochs

    def run_epochs_or_raise(workspace, part, update):
        if part is failing_part:
            raise RuntimeError("injected failure")
        run_epochs(workspace, part, update)

    monkeypatch.setattr(Workspace, "run_epochs", run_epochs_or_raise)
    architecture, settings = sample_architecture_and_settings(0)
    parameters, batch = create_problem(architecture, 1, settings.algo.horizon)
    with pytest.raises(RuntimeError, match="injected failure"):
        run_updates(architecture, settings, parameters, batch, use_kernel=True, thread_count=2)


def test_kernel_and_torch_statistics_agree():
    settings = compose_settings("algo=ppo")
    architecture = create_default_architecture(settings)
    parameters, batch = create_problem(architecture, 2, 256)
    _, torch_statistics = run_updates(architecture, settings, parameters, batch, use_kernel=False)
    _, kernel_statistics = run_updates(architecture, settings, parameters, batch, use_kernel=True)
    np.testing.assert_allclose(kernel_statistics, torch_statistics, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("max_grad_norm", ["null", 0.1])
@pytest.mark.parametrize("use_kernel", [False, True])
def test_member_update_is_independent_of_other_members_data(use_kernel, max_grad_norm):
    settings = compose_settings("algo=ppo", f"algo.max_grad_norm={max_grad_norm}", "algo.epochs=1")
    architecture = create_default_architecture(settings)
    parameters, batch = create_problem(architecture, 3, 256)
    baseline, _ = run_updates(architecture, settings, parameters, batch, use_kernel=use_kernel)
    batch.advantages[1] *= 1000
    batch.returns[1] *= 1000
    modified, _ = run_updates(architecture, settings, parameters, batch, use_kernel=use_kernel)
    assert torch.equal(baseline[[0, 2]], modified[[0, 2]])
    assert not torch.equal(baseline[1], modified[1])


def test_clipped_surrogate_matches_worked_example():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1])
    advantages = torch.tensor([2.0, -2, 2, -2, 1])
    expected = torch.tensor([2.4, -3.0, 1.0, -1.6, 1.1])
    torch.testing.assert_close(compute_clipped_surrogate(ratio, advantages, 0.2), expected)


def test_clipped_surrogate_rejects_broadcasting():
    with pytest.raises(ValueError, match="differ in shape"):
        compute_clipped_surrogate(torch.ones(4), torch.ones(4, 1), 0.2)
