"""The rule that selects the algorithm and the scale of the presets, at every entry point."""

import json
from pathlib import Path

import pytest
import yaml
from helpers import compose_settings, read_run_output
from sweep_helpers import run_sweep_command

import hybrid_search
from hybrid_search.config.compose import compose_config
from hybrid_search.config.hydra_compat import enter_multirun
from hybrid_search.errors import ConfigError
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.default_notices import warn_about_mixed_algorithms
from hybrid_search.sweep.execution.trial_choices import read_trial_choices
from hybrid_search.sweep.plugins import get_config_file_sources, install_defaults, store_config_file
from hybrid_search.training.command import find_auto_overrides

SMALL_BUDGET = "stop.max_env_steps=15e3"
SMALL_SHORT = ["budget_size=small", "episode_length=short"]
SPACES = f"env.id=toy_envs:ConfigurableSpaces-v0 {SMALL_BUDGET}"
TINY_RUN = ["env=pendulum", "env.max_episode_steps=5", "stop.max_env_steps=4000", "compile=false"]
TINY_RUN += ["workers=1", "eval.episodes=1", "eval.final_episodes=1", "network.hidden=[4]"]
TINY_RUN += ["stop.target_return=-1e9"]  # The first evaluation ends the run.


def resolve_overrides(command):
    return find_auto_overrides(compose_config(command.split()))


def create_plan(command, config_name="config", tuning_overrides=()):
    install_defaults()
    arguments = [*command.split(), "hydra.sweep.dir=sweep", "hydra.sweeper.objective=final_return"]
    sources = get_config_file_sources(config_name)
    config = compose_config(
        arguments, is_multirun=True, config_name=config_name, extra_sources=sources
    )
    with enter_multirun(config) as context:
        task_overrides = list(config.hydra.overrides.task)
        return plan_sweep(config, context.config_loader, task_overrides, None, tuning_overrides)


def store_plan(plan):
    """Write the files by which a later command recognizes the sweep as one that has started."""
    Path("sweep/trial-0000/seed-0").mkdir(parents=True)
    plan.manifest.save(plan.directory)


def list_algorithms(plan):
    return [config["algo"]["name"] for config in plan.space.base_configs.values()]


def list_scaled_values(plan):
    return [
        (config["algo"]["name"], config["algo"].get("horizon"), config["algo"].get("gamma"))
        for config in plan.space.base_configs.values()
    ]


def train_tiny_run(*overrides, run_dir="run", quiet=True):
    result = hybrid_search.train(overrides=[*TINY_RUN, *overrides], run_dir=run_dir, quiet=quiet)
    return RunDirectory(result.folder)


@pytest.mark.parametrize(
    ("command", "expected_overrides"),
    [
        ("env=pendulum stop.max_env_steps=50000", ["algo=sac", *SMALL_SHORT]),
        (
            "env=pendulum stop.max_env_steps=50001 env.max_episode_steps=201",
            ["algo=sac"],
        ),
        ("env=pendulum stop.max_env_steps=199999", ["budget_size=medium", SMALL_SHORT[1]]),
        ("env=pendulum stop.max_env_steps=200000", []),
        ("env=cartpole_v1 stop.max_env_steps=15001", []),
        pytest.param("env=pendulum stop.max_env_steps=1999", SMALL_SHORT, marks=pytest.mark.slow),
        ("env=u_wall", []),
        (f"env=cartpole_v1 {SMALL_BUDGET}", ["budget_size=small"]),
        (f"{SPACES} env.kwargs.action=mixed", SMALL_SHORT),
        (f"env=pendulum {SMALL_BUDGET} algo=ppo", SMALL_SHORT),
        pytest.param(
            f"env=pendulum {SMALL_BUDGET} algo=adaptive_ppo", SMALL_SHORT, marks=pytest.mark.slow
        ),
        (f"env=pendulum {SMALL_BUDGET} algo=es", []),
        (f"env=pendulum {SMALL_BUDGET} preset=classic", []),
        pytest.param(f"env=pendulum {SMALL_BUDGET} network=gru", [], marks=pytest.mark.slow),
        (f"env=pendulum {SMALL_BUDGET} budget_size=large", []),
        (f"env=pendulum {SMALL_BUDGET} stop.max_iterations=5", []),
        pytest.param(
            f"env=pendulum {SMALL_BUDGET} stop.max_seconds=5", SMALL_SHORT, marks=pytest.mark.slow
        ),
        pytest.param(
            "env=Pendulum-v1 budget_size=small",
            ["algo=sac", "episode_length=short"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_overrides_follow_spaces_episode_length_and_budget(command, expected_overrides):
    assert resolve_overrides(command) == expected_overrides


@pytest.mark.parametrize(
    ("override", "is_sac"),
    [
        ("algo.clip=0.3", False),
        ("es_optimizer=sgd", False),
        pytest.param("network.critic_width=32", False, marks=pytest.mark.slow),
        pytest.param("network.squash=false", False, marks=pytest.mark.slow),
        ("callbacks.stop._target_=early_stopping.EarlyStopping", False),
        pytest.param("algo.gamma=0.9", True, marks=pytest.mark.slow),
    ],
)
def test_setting_that_sac_cannot_follow_keeps_adaptive_ppo(override, is_sac):
    assert ("algo=sac" in resolve_overrides(f"env=pendulum {SMALL_BUDGET} {override}")) == is_sac


def test_setting_that_only_sac_has_selects_sac():
    assert compose_settings("env=Pendulum-v1", "algo.tau=0.5").algo.name == "sac"


@pytest.mark.slow
def test_users_files_and_overrides_take_precedence_over_scaled_values():
    path = Path("conf/preset/ppo/env/tuned_pendulum.yaml")
    path.parent.mkdir(parents=True)
    path.write_text("# @package _global_\nalgo: {gamma: 0.5}\n")
    plan = create_plan(f"algo=ppo env=pendulum {SMALL_BUDGET} algo.epochs=7 algo.clip=0.1,0.2")
    algo = plan.reference_settings.algo
    assert (algo.gamma, algo.epochs) == (0.5, 7)
    assert algo.horizon < compose_settings("algo=ppo", "env=pendulum").algo.horizon


def test_users_file_that_sac_does_not_load_keeps_adaptive_ppo():
    path = Path("conf/preset/ppo/network/mlp.yaml")
    path.parent.mkdir(parents=True)
    path.write_text("# @package _global_\nalgo: {gamma: 0.5}\n")
    assert resolve_overrides(f"env=pendulum {SMALL_BUDGET}") == SMALL_SHORT
    plan = create_plan(f"env=pendulum {SMALL_BUDGET} optimizer.lr=1e-3,2e-3")
    assert list_scaled_values(plan) == [("adaptive_ppo", 32, 0.5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "expected_algorithm"),
    [
        ({"algo=adaptive_ppo": {"optimizer.lr": "1e-3,1e-4"}}, "adaptive_ppo"),
        ({"algo.clip=0.2": {"optimizer.lr": "1e-3,1e-4"}}, "adaptive_ppo"),
        ({"env=pendulum": {"algo.gamma": "0.9,1.0"}}, "adaptive_ppo"),
        ({"algo=sac": {"optimizer.lr": "1e-3,1e-4"}}, "sac"),
    ],
)
def test_conditional_space_applies_under_the_default_algorithm(when, expected_algorithm):
    sweeper = {"params": {"algo.batch_size": "64,128"}, "when": when}
    Path("conditions.yaml").write_text(yaml.safe_dump({"hydra": {"sweeper": sweeper}}))
    plan = create_plan(f"env=pendulum {SMALL_BUDGET}", store_config_file("conditions.yaml", None))
    assert list_algorithms(plan) == [expected_algorithm]
    assert plan.trial_count == 4


@pytest.mark.slow
def test_cfg_prints_the_values_that_a_run_gets():
    process = run_sweep_command("env=pendulum", SMALL_BUDGET, "--cfg", "job")
    expected_algo = compose_settings("env=pendulum", "algo=sac", *SMALL_SHORT).algo
    algo = yaml.safe_load(process.stdout)["algo"]
    assert (algo["name"], algo["critic_hidden"]) == ("sac", expected_algo.critic_hidden)


@pytest.mark.slow
def test_run_prints_and_stores_its_choices_and_keeps_them_when_extended(capsys, caplog):
    run_directory = train_tiny_run(quiet=False)
    assert "Defaults: algo=sac (bounded continuous actions" in capsys.readouterr().err
    stored_algo = run_directory.read_config()["algo"]
    stored_choices = run_directory.read_metadata()["auto_choices"]
    assert [item["choice"] for item in stored_choices] == ["sac", "small", "short"]

    train_tiny_run("stop.max_env_steps=1e6", "stop.max_iterations=3", "stop.target_return=null")
    assert run_directory.read_summary()["iterations"] == 3
    assert run_directory.read_config()["algo"] == stored_algo
    assert run_directory.read_metadata()["auto_choices"] == stored_choices
    assert "Keeping the stored" not in caplog.text
    with pytest.raises(ConfigError, match=r"algo\.name=sac, not adaptive_ppo"):
        train_tiny_run("algo=adaptive_ppo")


@pytest.mark.slow
@pytest.mark.parametrize(("source_algo", "expected_algo"), [("sac",) * 2, ("ppo", "adaptive_ppo")])
def test_init_from_selects_the_algorithm_that_suits_the_source(source_algo, expected_algo):
    train_tiny_run(f"algo={source_algo}", run_dir="source")
    run_directory = train_tiny_run("init_from=source")
    assert run_directory.read_config()["algo"]["name"] == expected_algo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget_size", "expected_overrides"), [("small", SMALL_SHORT), ("large", [])]
)
def test_init_from_a_run_with_a_large_budget_keeps_the_standard_values(
    budget_size, expected_overrides
):
    source_overrides = ["algo=ppo", f"budget_size={budget_size}"]
    train_tiny_run(*source_overrides, run_dir="source")
    overrides = resolve_overrides(f"env=pendulum {SMALL_BUDGET} init_from=source")
    assert [line for line in overrides if not line.startswith("++")] == expected_overrides


@pytest.mark.slow
def test_sweep_trial_equals_the_single_run():
    result = hybrid_search.multirun(
        overrides=[*TINY_RUN, "algo.gamma=0.9,0.8"], sweep_dir="sweep", quiet=True
    )
    run_directory = train_tiny_run(f"algo.gamma={result.rows[0]['algo.gamma']}")
    assert read_run_output(result.run) == read_run_output(run_directory.path)
    assert json.loads(Path("sweep/sweep.json").read_text())["groups"]["algo"] == "sac"
    metadata = RunDirectory(result.run).read_metadata()
    assert metadata["auto_choices"] == run_directory.read_metadata()["auto_choices"]
    assert "algo=sac" in resolve_overrides(f"env=pendulum {SMALL_BUDGET} init_from={result.run}")


@pytest.mark.slow
def test_job_that_hydra_sets_up_stores_its_choices():
    overrides = [*TINY_RUN, "algo.gamma=0.9,0.8", "+hydra.job.env_set.EXAMPLE=1"]
    result = hybrid_search.multirun(overrides=overrides, sweep_dir="sweep", quiet=True)
    assert RunDirectory(result.run).read_metadata()["groups"]["budget_size"] == "small"


@pytest.mark.slow
def test_trial_has_the_choices_of_its_group_combination():
    plan = create_plan(f"env=pendulum,acrobot {SMALL_BUDGET}")
    store_plan(plan)
    for env, expected_algorithm in [("pendulum", "sac"), ("acrobot", "adaptive_ppo")]:
        overrides = plan.space.get_overrides({"env": env})
        groups, auto_choices = read_trial_choices(plan.directory / "trial-0000/seed-0", overrides)
        assert groups.items() >= {"env": env, "algo": expected_algorithm}.items()
        assert groups["budget_size"] == "small"
        assert auto_choices == plan.space.auto_choices[f"env={env}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dimension", "expected_algorithms"),
    [
        ("algo.gamma=0.9,0.99", ["sac"]),
        ("algo.gamma=0.99,1.0", ["adaptive_ppo"]),
        ("algo.gamma=0.99,1.5", ["sac"]),  # Neither algorithm accepts 1.5.
        ("algo.normalize_rewards=true,false", ["adaptive_ppo"]),
        ("network.squash=true,false", ["adaptive_ppo"]),
        ("algo.clip=0.1,0.2", ["adaptive_ppo"]),
        ("stop.max_env_steps=1e4,1e6", ["adaptive_ppo"]),
        ("stop.max_env_steps=1e3,1e4", ["adaptive_ppo"]),
        ("network=mlp,gru", ["adaptive_ppo"] * 2),
    ],
)
def test_trials_on_one_env_get_one_algorithm(dimension, expected_algorithms, caplog):
    plan = create_plan(f"env=pendulum {SMALL_BUDGET} {dimension}")
    warn_about_mixed_algorithms(plan.space)
    assert list_algorithms(plan) == expected_algorithms
    assert not caplog.text


@pytest.mark.slow
def test_dry_run_reports_different_algorithms_for_different_envs():
    overrides = [SMALL_BUDGET, "hydra.sweeper.dry_run=true"]
    process = run_sweep_command("-m", "env=pendulum,acrobot", *overrides)
    assert "Defaults for env=pendulum: algo=sac" in process.stderr
    assert "algorithms: sac for env=pendulum; adaptive_ppo for env=acrobot" in process.stderr


@pytest.mark.slow
def test_extended_sweep_keeps_its_algorithm_and_settings():
    stored_plan = create_plan(f"env=pendulum {SMALL_BUDGET} algo.gamma=0.9,0.99")
    store_plan(stored_plan)
    plan = create_plan("env=pendulum stop.max_env_steps=15e3,1e6 algo.gamma=0.9,0.99")
    assert plan.reference_settings.algo == stored_plan.reference_settings.algo
    assert plan.space.auto_choices == stored_plan.space.auto_choices
    plan = create_plan("algo=ppo,es env=pendulum stop.max_env_steps=15e3,1e6 algo.gamma=0.9,0.99")
    assert list_algorithms(plan) == ["sac", "ppo", "es"]
    assert list_scaled_values(plan)[:2] == [("sac", 64, 0.97), ("ppo", 32, 0.95)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dimension", "expected_values"),
    [
        ("algo=adaptive_ppo,ppo", ("ppo", 128, 0.995)),
        ("optimizer=adam,rmsprop", ("adaptive_ppo", 128, 0.995)),
        ("env=pendulum,Pendulum-v1", ("sac", 64, 0.97)),  # The rule applies to a new env.
    ],
)
def test_extension_of_a_sweep_without_automatic_choices(dimension, expected_values):
    command = f"env=pendulum {SMALL_BUDGET} optimizer.lr=1e-3,2e-3"
    plan = create_plan(f"{command} budget_size=large")
    # This leaves what 0.2.0 stored: the standard values, and no choice of the scale.
    del plan.space.fixed_overrides["budget_size"], plan.manifest.groups["budget_size"]
    plan.space.auto_choices.clear()
    store_plan(plan)
    plan = create_plan(f"{command} {dimension}")
    assert list_scaled_values(plan) == [("adaptive_ppo", 128, 0.995), expected_values]


@pytest.mark.slow
def test_continued_tuning_sweep_keeps_its_baseline():
    command = "env=pendulum algo=ppo optimizer.lr=1.5e-3,3e-3 stop.max_env_steps=15e3"
    store_plan(create_plan(command, "tune"))
    (params,) = create_plan(f"{command},1e6", "tune").default_params
    assert (params["optimizer.lr"], params["stop.max_env_steps"]) == (3e-3, 15e3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_algorithms"),
    [
        (f"env=pendulum {SMALL_BUDGET}", ["sac", "adaptive_ppo"]),
        ("env=Pendulum-v1", ["adaptive_ppo", "ppo"]),
        (f"env=pendulum {SMALL_BUDGET} algo=es,ppo", ["es", "ppo"]),
    ],
)
def test_tuning_baseline_is_the_default_algorithm(command, expected_algorithms):
    plan = create_plan(command, "tune")
    assert [params["algo"] for params in plan.default_params[:2]] == expected_algorithms


@pytest.mark.slow
def test_stored_tuning_sweep_does_not_gain_sac():
    store_plan(create_plan(f"env=pendulum {SMALL_BUDGET} algo=adaptive_ppo,ppo", "tune"))
    assert "sac" not in list_algorithms(create_plan(f"env=pendulum {SMALL_BUDGET}", "tune"))


@pytest.mark.slow
def test_shortening_the_runs_of_a_tuning_sweep_changes_no_default():
    plan = create_plan("env=Pendulum-v1 algo=ppo", "tune", ["stop.max_env_steps=9000"])
    assert plan.reference_settings.stop.max_env_steps == 9000
    assert plan.reference_settings.algo == compose_settings("env=Pendulum-v1", "algo=ppo").algo
    store_plan(plan)
    plan = create_plan("env=Pendulum-v1 algo=ppo,adaptive_ppo", "tune")
    assert list_scaled_values(plan) == [("ppo", 128, 0.995), ("adaptive_ppo", 128, 0.995)]
