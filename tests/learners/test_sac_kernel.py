"""SAC's compiled update against the torch backend, and on one thread against two."""

import copy
import math
from contextlib import closing, nullcontext
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces

from hybrid_search._kernels.constants import MAX_LOG_STD, MIN_LOG_STD
from hybrid_search._kernels.sac_mlp.updates import precompile_sac_kernel, run_sac_updates
from hybrid_search._kernels.sac_mlp.workspace import Workspace
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.learners.compiled_update import ThreadingSelector
from hybrid_search.learners.replay.buffer import Transitions
from hybrid_search.learners.sac.critic import CriticLayout, sample_critic_params
from hybrid_search.learners.sac.numba_backend import NumbaMlpBackend
from hybrid_search.learners.sac.torch_backend import TorchBackend
from hybrid_search.learners.sac.types import SacState, TrainableVector, UpdateInputs
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.torch_network import TorchNetwork
from hybrid_search.runtime.thread_pool import ThreadPool

TAU = 0.2
IS_ACTOR_UPDATE = np.array([False, True, True, False, True])
# SGD and a large `eps` keep the magnitude of the gradient visible in the parameters.
HYPERPARAMS = {"adam": (0.01, 0.1, 0.01, 1e-3), "rmsprop": (0.003, 0.1, 1e-2), "sgd": (0.02, 0.5)}


class Case(NamedTuple):
    hidden: tuple = (20, 13)
    activation: str = "relu"
    critic_hidden: tuple = (37, 18)
    critic_layer_norm: bool = True
    atom_count: int | None = 11
    optimizer: str = "sgd"
    batch_size: int = 150
    feature_dim: int = 5
    action_size: int = 3


CASES = {
    "categorical": Case(),
    "scalar": Case(atom_count=None, critic_layer_norm=False, optimizer="adam"),
    "scalar_with_layer_norm": Case(atom_count=None, activation="tanh", optimizer="rmsprop"),
    "two_atoms": Case(atom_count=2, critic_layer_norm=False, activation="elu", batch_size=33),
    "linear_actor": Case(hidden=(), critic_hidden=(9,), batch_size=20, action_size=1),
    "one_sample": Case(batch_size=1, feature_dim=1, critic_hidden=(8, 1, 8)),
    "deep": Case(hidden=(8, 40, 8), activation="silu", critic_hidden=(16, 70, 5), action_size=19),
    "wide": Case(
        hidden=(64,), critic_hidden=(330, 64), atom_count=51, optimizer="adam", batch_size=300
    ),
}


class Problem:
    """Random networks, and the inputs of their updates."""

    def __init__(self, case):
        self.case = case
        action = ActionLayout.from_space(spaces.Box(-1, 1, (case.action_size,)))
        self.architecture = Architecture(
            ObservationLayout(case.feature_dim),
            action,
            case.hidden,
            case.activation,
            squash=True,
            has_critic=False,
            has_std_layer=True,
        )
        self.critic_layout = CriticLayout.from_settings(case, self.architecture)
        self.rng = np.random.default_rng(0)
        actor = torch.from_numpy(0.1 * self.sample_normal(1, self.architecture.param_count))
        actor[:, self.architecture.log_std_bias_slice] = -1
        self.state = SacState(
            actor=TrainableVector(actor, case.optimizer),
            critics=TrainableVector(self.sample_critics(actor, seed=0), case.optimizer),
            log_temperature=TrainableVector(torch.tensor([[math.log(0.2)]]), case.optimizer),
            target_critics=self.sample_critics(actor, seed=1),
        )
        self.inputs = self.sample_inputs()

    def sample_normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def sample_critics(self, actor, seed):
        return sample_critic_params(self.critic_layout, actor, seed)

    def sample_inputs(self):
        case = self.case
        shape = (len(IS_ACTOR_UPDATE), case.batch_size)
        pixels = np.zeros((*shape, 0), np.uint8)
        # Rewards of this size shift many atoms past both ends of their range.
        transitions = Transitions(
            features=self.sample_normal(*shape, case.feature_dim),
            pixels=pixels,
            actions=np.tanh(self.sample_normal(*shape, case.action_size)),
            rewards=3 * self.sample_normal(*shape),
            discounts=self.rng.choice(np.float32([0, 0.9, 0.99]), shape),
            next_features=self.sample_normal(*shape, case.feature_dim),
            next_pixels=pixels,
        )
        hyperparams = np.tile(np.float32(HYPERPARAMS[case.optimizer]), (len(IS_ACTOR_UPDATE), 1))
        hyperparams[:, 0] *= np.linspace(1, 0.5, len(hyperparams))
        return UpdateInputs(
            transitions=transitions,
            next_action_noise=self.sample_normal(*shape, case.action_size),
            action_noise=self.sample_normal(IS_ACTOR_UPDATE.sum(), *shape[1:], case.action_size),
            is_actor_update=IS_ACTOR_UPDATE,
            critic_hyperparams=hyperparams,
            actor_hyperparams=hyperparams[-IS_ACTOR_UPDATE.sum() :],
            observation_scaling=np.zeros((2, case.feature_dim), np.float32),
            target_entropy=-1.5,
        )

    def run_torch(self):
        state = copy.deepcopy(self.state)
        network = TorchNetwork(self.architecture)
        backend = TorchBackend(
            state, network, self.critic_layout, optimizer_name=self.case.optimizer, tau=TAU
        )
        return self.collect_results(backend, state)

    def run_kernel(self, thread_count=1):
        state = copy.deepcopy(self.state)
        with closing(ThreadPool(thread_count)) as thread_pool:
            backend = NumbaMlpBackend(
                state,
                self.architecture,
                self.critic_layout,
                thread_pool,
                optimizer_name=self.case.optimizer,
                tau=TAU,
                batch_size=self.case.batch_size,
            )
            return self.collect_results(backend, state)

    def collect_results(self, backend, state):
        """Call `backend` twice, and return the statistics and every tensor of `state` by name."""
        statistics = np.stack([backend.run_updates(self.inputs) for _ in range(2)])
        results = {"statistics": torch.from_numpy(statistics), "targets": state.target_critics}
        for name in ("actor", "critics", "log_temperature"):
            vector = getattr(state, name)
            results[name] = vector.params
            results[f"{name} moments"] = torch.stack(vector.optimizer.moments)
        return results


def assert_kernel_matches_torch(problem, tolerance=2e-5):
    expected = problem.run_torch()
    for name in ("actor", "critics", "log_temperature"):
        change = expected[name] - getattr(problem.state, name).params
        assert change.abs().max() > 10 * tolerance
    torch.testing.assert_close(problem.run_kernel(), expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_kernel_matches_torch(case):
    assert_kernel_matches_torch(Problem(case))


def test_kernel_matches_torch_where_log_std_is_clamped():
    problem = Problem(Case())
    biases = problem.state.actor.params[0, problem.architecture.log_std_bias_slice]
    biases[:2] = torch.tensor([MIN_LOG_STD, MAX_LOG_STD])
    # Without this, tanh would saturate, where rounding dominates log π.
    problem.inputs.action_noise[..., 1] *= 0.05
    problem.inputs.next_action_noise[..., 1] *= 0.05
    assert_kernel_matches_torch(problem)


def test_kernel_matches_torch_where_actions_saturate():
    problem = Problem(Case())
    mean_layer = problem.architecture.layout.actor[-1]
    problem.state.actor.params[0, mean_layer.end - 2 : mean_layer.end] = torch.tensor([-15, 100])
    assert_kernel_matches_torch(problem)


@pytest.mark.parametrize("case_name", ["categorical", "scalar"])
@pytest.mark.parametrize("reward", [math.nan, math.inf])
def test_non_finite_reward_gives_the_same_loss_as_torch(case_name, reward):
    problem = Problem(CASES[case_name])
    problem.inputs.transitions.rewards[0, 7] = reward
    value_losses = [
        results["statistics"][0, 0] for results in (problem.run_kernel(), problem.run_torch())
    ]
    torch.testing.assert_close(*value_losses, equal_nan=True)


@pytest.fixture
def always_split(monkeypatch):
    """Make a backend use two threads whenever its pool has them."""
    monkeypatch.setattr(
        ThreadingSelector, "select_mode", lambda self, _: nullcontext(self._can_split)
    )


@pytest.mark.usefixtures("always_split")
@pytest.mark.parametrize("case_name", ["categorical", "scalar", "one_sample"])
def test_two_threads_give_identical_results(case_name):
    problem = Problem(CASES[case_name])
    torch.testing.assert_close(problem.run_kernel(2), problem.run_kernel(1), atol=0, rtol=0)


@pytest.mark.parametrize("failing_part", [0, 1])
def test_failing_thread_releases_its_peer(failing_part, monkeypatch):
    run_part = Workspace.run_part

    def run_part_or_raise(workspace, part):
        if part == failing_part:
            raise MemoryError
        run_part(workspace, part)

    monkeypatch.setattr(Workspace, "run_part", run_part_or_raise)
    with pytest.raises(MemoryError):
        Problem(Case()).run_kernel(thread_count=2)


def test_precompilation_uses_the_signature_of_an_update():
    precompile_sac_kernel()
    Problem(Case()).run_kernel()
    assert len(run_sac_updates.signatures) == 1
