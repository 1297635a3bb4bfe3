"""The values that the built-in config groups and presets compose to."""

import pytest
import yaml
from helpers import PAPER_ALGORITHMS, ROOT, compose_settings, mark_slow_except

from hybrid_search.settings.base import flatten_dict

CARTPOLE_PPO = {
    "algo.horizon": 256,
    "algo.batch_size": 32,
    "algo.clip": 0.2,
    "algo.gamma": 0.99,
    "algo.gae_lambda": 1,
    "algo.entropy_coef": 0,
    "algo.num_envs": 1,
    "optimizer.lr": 1e-4,
    "optimizer.name": "adam",
    "network.hidden": [100, 100],
    "network.tied_layers": 1,
}
WALKER_PPO = CARTPOLE_PPO | {
    "algo.horizon": 2048,
    "algo.batch_size": 64,
    "algo.entropy_coef": 1e-4,
    "network.tied_layers": 0,
    "network.initial_std": 0.69,
    "network.squash": True,
}
POPULATION = {"algo.population": 5, "algo.sigma2": 0.1, "algo.mirrored": False}
HYBRID = POPULATION | {"algo.epochs": 1, "es_optimizer.name": "sgd", "es_optimizer.lr": 1e-3}
PURE_ES = {"optimizer.name": "sgd", "optimizer.momentum": 0, "network.hidden": [100]}
MAX_PPO = POPULATION | {"algo.ppo_iterations": 3, "algo.epochs": 1}
CARTPOLE_ES = {"algo.shaping": "none"}
WALKER_ES = {"algo.shaping": "zscore", "algo.sigma2": 0.01}
PAPER_VALUES = {
    ("ppo", "cartpole"): CARTPOLE_PPO | {"algo.epochs": 3},
    ("es", "cartpole"): POPULATION | PURE_ES | CARTPOLE_ES | {"optimizer.lr": 1e-3},
    ("es_ppo", "cartpole"): CARTPOLE_PPO | HYBRID | CARTPOLE_ES | {"algo.ppo_iterations": 3},
    ("max_ppo", "cartpole"): CARTPOLE_PPO | MAX_PPO | {"algo.sigma2": 0.001},
    ("alt_ppo", "cartpole"): CARTPOLE_PPO | HYBRID | CARTPOLE_ES | {"algo.es_every": 5},
    ("ppo", "bipedal_walker"): WALKER_PPO | {"algo.epochs": 3},
    ("es", "bipedal_walker"): PURE_ES | WALKER_ES | {"algo.population": 20, "optimizer.lr": 0.01},
    ("es_ppo", "bipedal_walker"): WALKER_PPO | HYBRID | WALKER_ES | {"algo.ppo_iterations": 3},
    ("max_ppo", "bipedal_walker"): WALKER_PPO | MAX_PPO | {"algo.sigma2": 1e-4},
    ("alt_ppo", "bipedal_walker"): WALKER_PPO | HYBRID | WALKER_ES | {"algo.es_every": 5},
}
PAPER_STOP_VALUES = {
    "cartpole": {
        "stop.target_return": 200,
        "stop.max_iterations": 3000,
        "stop.max_env_steps": None,
    },
    "bipedal_walker": {"stop.target_return": 300, "stop.max_env_steps": 2_000_000},
}
PAPER_COMMON_VALUES = {
    "stop.target_streak": 10,
    "network.init": "torch",
    "algo.normalize_observations": False,
}


def list_choices(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def read_conf_file(name):
    return yaml.safe_load((ROOT / f"conf/{name}.yaml").read_text("utf-8"))


def get_env_overrides(env):
    return ["env=gym", "env.id=Any-v0"] if env == "gym" else [f"env={env}"]


@pytest.mark.parametrize(("algo", "env"), PAPER_VALUES)
def test_algo_and_env_alone_select_the_papers_settings(algo, env):
    values = flatten_dict(compose_settings(f"algo={algo}", f"env={env}").to_dict())
    expected = PAPER_VALUES[algo, env] | PAPER_STOP_VALUES[env] | PAPER_COMMON_VALUES
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    "algo", mark_slow_except(["adaptive_ppo"], [*PAPER_ALGORITHMS, "adaptive_ppo"])
)
def test_every_env_composes_with_every_algorithm(algo):
    for env in list_choices("env"):
        settings = compose_settings(f"algo={algo}", *get_env_overrides(env), "preset=tuned")
        assert settings.algo.name == algo


@pytest.mark.parametrize("env", list_choices("env"))
def test_every_env_composes_with_the_paper_preset(env):
    assert compose_settings(*get_env_overrides(env), "preset=paper").network.hidden == [100, 100]


@pytest.mark.parametrize("algo", ["es_ppo", "adaptive_ppo"])
@pytest.mark.parametrize("group", ["optimizer", "es_optimizer", "tracker"])
def test_every_choice_of_a_named_group_composes(group, algo):
    assert list_choices(group)
    for choice in list_choices(group):
        values = compose_settings(f"algo={algo}", f"{group}={choice}").to_dict()
        assert values[group]["name"] == choice


@pytest.mark.parametrize("algo", ["es_ppo", "adaptive_ppo"])
def test_every_network_choice_composes_to_the_values_of_its_file(algo):
    assert list_choices("network")
    for choice in list_choices("network"):
        required_overrides = ["network.target=modules:Plain"] if choice == "module" else []
        settings = compose_settings(f"algo={algo}", f"network={choice}", *required_overrides)
        expected = {
            key: value
            for key, value in read_conf_file(f"network/{choice}").items()
            if key not in ("defaults", "_when_") and value != "???"
        }
        if algo == "adaptive_ppo" and choice == "mlp":
            conditional_values = read_conf_file("preset/ppo/tuned")["_when_"]
            expected |= conditional_values["network=mlp,linear,module"]["network"]
        assert settings.to_dict()["network"].items() >= expected.items()
        assert (settings.network.init == "orthogonal") != choice.startswith("paper")


@pytest.mark.parametrize(
    ("command", "algo"),
    [
        ("", "es_ppo"),
        ("env=bipedal_walker", "es_ppo"),
        ("env.id=Any-v0 preset=paper", "es_ppo"),
        ("env.id=Any-v0 preset=classic", "ppo"),
        ("env.id=Any-v0", "adaptive_ppo"),
        ("env=bipedal_walker preset=tuned network=gru optimizer=sgd", "adaptive_ppo"),
        ("env=bipedal_walker preset=tuned es_optimizer=sgd", "adaptive_ppo"),
    ],
)
def test_preset_selects_the_default_algorithm(command, algo):
    overrides = command.split()
    assert compose_settings(*overrides) == compose_settings(*overrides, f"algo={algo}")


def test_every_condition_in_a_preset_names_existing_choices():
    terms = []
    for path in (ROOT / "conf").rglob("*.yaml"):
        for condition in (yaml.safe_load(path.read_text("utf-8")) or {}).get("_when_", {}):
            terms += condition.split()
    assert terms
    for term in terms:
        group, _, choices = term.partition("=")
        assert set(choices.split(",")) <= set(list_choices(group)), term


def test_adaptive_ppo_has_one_set_of_defaults_for_all_envs():
    reference = compose_settings("algo=adaptive_ppo", "env=cartpole")
    assert reference.preset == "tuned"
    assert reference.es_optimizer.beta1 == 0
    for env in ["cartpole_v1", "acrobot", "pendulum", "lunar_lander", "bipedal_walker"]:
        settings = compose_settings("algo=adaptive_ppo", f"env={env}")
        for group in ("algo", "network", "optimizer", "es_optimizer"):
            assert getattr(settings, group) == getattr(reference, group)
    walker_settings = compose_settings("algo=adaptive_ppo", "env=bipedal_walker")
    assert walker_settings.stop.max_env_steps == 3_000_000


def test_overrides_take_precedence_over_the_preset():
    settings = compose_settings(
        "env=bipedal_walker",
        "network=mlp",
        "optimizer=rmsprop",
        "es_optimizer=adam",
        "algo.horizon=7",
        "optimizer.lr=0.5",
        "stop.max_env_steps=3e6",
        "stop.target_return=null",
    )
    assert settings.network.hidden == [64, 64]
    assert settings.network.activation == "tanh"
    assert settings.optimizer.name == "rmsprop"
    assert settings.optimizer.lr == 0.5
    assert settings.es_optimizer.name == "adam"
    assert settings.algo.horizon == 7
    assert settings.stop.max_env_steps == 3_000_000
    assert settings.stop.target_return is None


def test_env_id_alone_does_not_inherit_cartpole_settings():
    settings = compose_settings("env.id=LunarLander-v3", "env.kwargs.gravity=-5.0")
    assert settings.preset == "tuned"
    assert settings.stop.target_return is None
    assert settings.env.kwargs == {"gravity": -5}


@pytest.mark.parametrize("network", ["cnn", "gru"])
def test_tuned_ppo_has_no_additions_on_a_shared_trunk(network):
    overrides = ["algo=ppo", "env=mountain_car", f"network={network}"]
    if network == "cnn":  # The presets differ in these two ordinary hyperparameters.
        overrides += ["algo.batch_size=256", "algo.value_coef=0.5"]
    tuned = compose_settings(*overrides, "preset=tuned")
    classic = compose_settings(*overrides, "preset=classic")
    for group in ("algo", "network", "optimizer"):
        assert getattr(tuned, group) == getattr(classic, group)


@pytest.mark.parametrize("algo", ["es_ppo", "max_ppo"])
def test_recurrent_population_reuses_only_the_latest_rollouts(algo):
    settings = compose_settings(f"algo={algo}", "env=pendulum", "network=gru")
    assert settings.algo.reuse_rollouts == settings.algo.population
