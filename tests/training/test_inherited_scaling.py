"""Warm starts in an env whose observations have another range than the source's."""

import numpy as np
import pytest
from helpers import get_small_overrides, mark_slow_except, read_run_output, train_quickly
from transfer_envs import Gauge

from hybrid_search import Algorithm, load_policy, register, train
from hybrid_search.algorithms import registry
from hybrid_search.settings.algo import RefineSettings
from hybrid_search.storage.run_directory import RunDirectory

ENV = "env.id=transfer_envs:Gauge-v0"
NARROW_LIMIT = 5
NO_LEARNING = {
    "ppo": ["optimizer.lr=1e-12"],
    "es": ["optimizer.lr=1e-12"],
    "pbt": ["optimizer.lr=1e-12"],
    "es_ppo": ["optimizer.lr=1e-12", "es_optimizer.lr=1e-12"],
    "alt_ppo": ["optimizer.lr=1e-12", "es_optimizer.lr=1e-12"],
    "adaptive_ppo": ["optimizer.lr=1e-12", "es_optimizer.lr=1e-12"],
    "max_ppo": ["optimizer.lr=1e-12", "algo.sigma2=1e-20", "algo.max_fitness_step_fraction=0.01"],
}
NETWORKS = {
    "mlp": ["network.hidden=[8,8]"],
    "tied": ["network.hidden=[8,8]", "network.tied_layers=1"],
    "linear": ["network=linear"],
    "gru": ["network=gru", "network.gru_hidden_size=5", "network.encoder_dim=7"],
    "cnn": ["network.encoder_dim=7"],
}


def train_briefly(algo, *overrides, iteration_count=4, run_dir):
    algo_overrides = [line for line in get_small_overrides(algo) if not line.startswith("network")]
    budget = f"stop.max_iterations={iteration_count}"
    return train_quickly(algo, "gym", ENV, *algo_overrides, budget, *overrides, run_dir=run_dir)


def train_source(*overrides, reading_limit=NARROW_LIMIT):
    """Train a policy whose large initial weights make its action depend on the observation."""
    limit = f"env.kwargs.reading_limit={reading_limit}"
    train_briefly("ppo", limit, "network.init=torch", *overrides, run_dir="source")
    return load_policy("source")


def sample_narrow_actions(policy, *, has_image=False):
    """Return actions that are sampled with fixed noise, and so reflect all of the logits."""
    env = Gauge(NARROW_LIMIT, has_image)
    policy.reset(seed=0)
    return [policy(env.reset(seed=seed)[0], stochastic=True) for seed in range(300)]


@pytest.mark.parametrize(
    ("algo", "network"),
    mark_slow_except(
        [
            ("pbt", "mlp"),
            ("max_ppo", "tied"),
            ("adaptive_ppo", "mlp"),
            ("es", "gru"),
            ("ppo", "cnn"),
        ],
        [
            *((algo, "mlp") for algo in NO_LEARNING),
            *(("ppo", network) for network in NETWORKS if network != "mlp"),
            ("max_ppo", "tied"),
            ("es", "gru"),
        ],
    ),
)
def test_scaling_adapts_without_changing_actions_on_the_old_range(algo, network):
    has_image = network == "cnn"
    env_override = f"env.kwargs.has_image={has_image}"
    source_policy = train_source(env_override, *NETWORKS[network])
    train_briefly(algo, "init_from=source", env_override, *NO_LEARNING[algo], run_dir="run")
    expected_actions = sample_narrow_actions(source_policy, has_image=has_image)
    for best in (False, True):
        policy = load_policy("run", best=best)
        assert sample_narrow_actions(policy, has_image=has_image) == expected_actions
    # The noise and the reading alternate in the statistics, and only the reading's range grew.
    factors = source_policy.scaling[1] / load_policy("run", best=False).scaling[1]
    assert (factors[::2] == 1).all()
    assert (factors[1::2] >= 16).all()


def test_critic_weights_compensate_too():
    train_source("network.hidden=[8,8]", "network.critic_width=null")
    overrides = ["init_from=source/policy.safetensors", "network.critic_width=null"]
    train_briefly("ppo", *overrides, *NO_LEARNING["ppo"], run_dir="run")
    source_policy, policy = (load_policy(path, best=False) for path in ("source", "run"))
    factor = source_policy.scaling[1, 1] / policy.scaling[1, 1]
    assert factor >= 16

    # The critic follows the actor, and begins with the 8 weights of each of the two features.
    critic_start = source_policy.architecture.actor_param_count
    (expected_params,) = RunDirectory("source").read_checkpoint()["params"].copy()
    expected_params[critic_start + 8 : critic_start + 16] *= factor
    (params,) = RunDirectory("run").read_checkpoint()["params"]
    np.testing.assert_allclose(params[critic_start:], expected_params[critic_start:], atol=1e-6)


def test_narrower_range_keeps_the_scaling():
    source_policy = train_source(reading_limit=100)
    train_briefly("ppo", "init_from=source", "env.kwargs.reading_limit=5", run_dir="run")
    np.testing.assert_equal(load_policy("run", best=False).scaling, source_policy.scaling)


def test_run_without_the_setting_keeps_frozen_statistics():
    source_policy = train_source()
    train_briefly("ppo", "init_from=source", "adapt_inherited_stats=null", run_dir="run")
    np.testing.assert_equal(load_policy("run", best=False).scaling, source_policy.scaling)


def test_tracked_parameters_of_a_users_algorithm_are_converted(monkeypatch):
    monkeypatch.setattr(registry, "ALGORITHMS", dict(registry.ALGORITHMS))
    source_policy = train_source()

    @register("anchored_ppo")
    class AnchoredPpo(Algorithm):
        Settings = RefineSettings

        def setup(self):
            self.learner = self.operators.refiner(self.settings, members=1)
            self.anchor = self.operators.starting_parameters()
            self.operators.track(anchor=self.anchor)

        def iterate(self, params):
            self.learner.train(params)
            return self.anchor.clone()

    train_briefly("ppo", "init_from=source", "algo.name=anchored_ppo", run_dir="run")
    policy = load_policy("run", best=False)
    assert policy.scaling[1, 1] < source_policy.scaling[1, 1]
    assert sample_narrow_actions(policy) == sample_narrow_actions(source_policy)


def test_resume_is_exact_across_a_rescaling():
    train_source()
    overrides = ["init_from=source", "optimizer.schedule=null", "eval.every_steps=null"]
    train_briefly("pbt", *overrides, run_dir="uninterrupted")
    for iteration_count in (1, 2, 4):
        train_briefly("pbt", *overrides, iteration_count=iteration_count, run_dir="resumed")
    resumed, uninterrupted = map(read_run_output, ("resumed", "uninterrupted"))
    assert resumed.policy_bytes == uninterrupted.policy_bytes
    assert resumed.metrics == uninterrupted.metrics


@pytest.mark.slow
def test_policy_learns_a_range_that_is_twenty_times_wider():
    source_overrides = [ENV, "workers=1", "env.kwargs.reading_limit=5", "stop.max_env_steps=3000"]
    train("ppo", "gym", source_overrides, "source", quiet=True)
    overrides = [ENV, "workers=1", "init_from=source", "stop.max_env_steps=6e4"]
    assert train("ppo", "gym", overrides, quiet=True).summary["final_return"] >= 9


def test_weights_grow_by_a_bounded_factor():
    source_policy = train_source(reading_limit=0.01)
    overrides = ["env.kwargs.reading_limit=100", "init_from=source", *NO_LEARNING["ppo"]]
    train_briefly("ppo", *overrides, run_dir="wide")
    policy = load_policy("wide", best=False)
    assert (source_policy.scaling[1] / policy.scaling[1]).max() > 1000
    assert abs(policy.parameters).max() <= 33 * abs(source_policy.parameters).max()
