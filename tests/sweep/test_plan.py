"""Planning a sweep from its command and its files, without running it."""

import hashlib
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import PAPER_ALGORITHMS, ROOT, compose_settings
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from hybrid_search.analysis.loading.runs import Run
from hybrid_search.analysis.objectives import Objective
from hybrid_search.config.compose import CONFIGS_WITH_IMPLIED_GROUPS, compose_config
from hybrid_search.config.hydra_compat import translate_hydra_errors
from hybrid_search.config.overrides import complete_overrides
from hybrid_search.errors import ConfigError
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.dry_run import format_dry_run
from hybrid_search.sweep.plugins import SearchPath, install_plugins, store_config_file
from hybrid_search.sweep.results.trial import TrialState
from hybrid_search.sweep.scheduling.budget_scaling import BudgetScaler, TimeEstimate
from hybrid_search.sweep.scheduling.run_cost import RunCostModel
from hybrid_search.sweep.scheduling.study import OptunaStudy
from hybrid_search.sweep.space import search_space

SWEEP_FILE = """\
defaults:
  - config
  - override algo: es
  - _self_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo.sigma2: 0.1,0.01
      optimizer.lr: 0.001,0.0025
"""
CONDITIONAL_SWEEP_FILE = """\
hydra:
  sweeper:
    params:
      algo: ppo, es
      optimizer.lr: 0.001, 0.002
      algo.shaping: rank, none
    when:
      algo=es:
        optimizer.lr: 0.03
      algo=es algo.shaping=none:
        algo.sigma2: [0.1, 0.2]
"""


@pytest.fixture(autouse=True)
def install_hydra_plugins(monkeypatch):
    install_plugins()
    monkeypatch.setattr(SearchPath, "config_file_sources", [])


def create_plan(config_name, *arguments):
    with translate_hydra_errors():
        config_name = store_config_file(config_name, None)
        with initialize_config_module("hybrid_search_conf"):
            loader = GlobalHydra.instance().config_loader()
            overrides = complete_overrides(arguments, imply_groups=False)
            config = loader.load_configuration(config_name, overrides, RunMode.MULTIRUN)
            return plan_sweep(config, loader, OmegaConf.to_container(config.hydra.overrides.task))


def create_sampler_plan(sampler, *arguments):
    overrides = ["algo=es", "algo.sigma2=interval(0.01,1.0)", "hydra.sweeper.sampler.seed=0"]
    return create_plan("config", f"hydra/sweeper/sampler={sampler}", *overrides, *arguments)


def list_grid(config_name, *arguments):
    """Return the values of each trial as one string, after checking that all trials are valid."""
    plan = create_plan(config_name, *arguments)
    assert len(list(plan.iter_valid_trials())) == len(plan.grid)
    return [" ".join(map(str, params.values())) for params in plan.grid]


def add_sweeper_line(line):
    return SWEEP_FILE.replace("    params:", f"    {line}\n    params:")


def test_every_paper_algorithm_has_a_sweep_on_both_envs():
    names = {path.stem for path in (ROOT / "sweeps").glob("*.yaml")}
    envs = ("cartpole", "bipedal_walker")
    assert {f"{algorithm}_{env}" for algorithm in PAPER_ALGORITHMS for env in envs} <= names


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "sweeps").glob("*_*.yaml")))
def test_every_trial_of_a_builtin_sweep_is_valid(name):
    plan = create_plan(name)
    assert len(list(plan.iter_valid_trials())) == (len(plan.grid) if plan.is_grid else 100)
    assert plan.seeds == list(range(5))
    assert plan.holdout_seeds == list(range(1000, 1005))
    assert name.startswith(plan.reference_settings.algo.name)
    assert name.startswith("ppo") or {"algo.sigma2", "optimizer.lr"} <= set(plan.space.dimensions)


def test_paper_grids_have_the_published_sizes():
    assert create_plan("ppo_cartpole").trial_count == 18
    assert create_plan("es_cartpole").trial_count == 27


def test_slurm_launcher_config_composes():
    with initialize_config_module("hybrid_search_conf"):
        config = compose("es_cartpole", ["hydra/launcher=slurm"], return_hydra_config=True)
    assert config.hydra.launcher.max_num_timeout > 0


@pytest.mark.parametrize(
    "content",
    [
        SWEEP_FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        SWEEP_FILE.encode("utf-16"),
        SWEEP_FILE.replace("0.1,0.01", "[0.1, 1e-2]  # σ²").encode(),
        SWEEP_FILE.replace("0.1,0.01", "\n        - .1\n        - 0.01").encode(),
        SWEEP_FILE.replace("0.1,0.01", '"choice(0.1, 0.01)"').encode(),
        SWEEP_FILE.replace("0.001,0.0025", "1e-3, 2.5E-3").encode(),
        SWEEP_FILE.replace("algo.sigma2:", "algo:\n        sigma2:").encode(),
        b"---\n"
        + SWEEP_FILE.replace("  - _self_\n", "").replace("  mode: MULTIRUN\n", "").encode(),
    ],
    ids=["windows", "utf-16", "list", "dashes", "choice", "exponents", "nested", "minimal"],
)
def test_equivalent_sweep_files_give_the_same_trials(content):
    Path("reference.yaml").write_text(SWEEP_FILE)
    Path("variant.yml").write_bytes(content)
    expected_trials = list(create_plan("reference").iter_valid_trials())
    assert list(create_plan("variant").iter_valid_trials()) == expected_trials
    assert create_plan("variant.yml").trial_count == 4


@pytest.mark.parametrize(
    ("value", "expected_widths"), [("[8, 4]", {(8, 4)}), ("[[8, 4], [2]]", {(8, 4), (2,)})]
)
def test_list_of_widths_is_one_value_and_list_of_lists_is_a_choice(value, expected_widths):
    Path("custom.yaml").write_text(f"{SWEEP_FILE}      network.hidden: {value}\n")
    trials = create_plan("custom").iter_valid_trials()
    assert {tuple(trial.settings.network.hidden) for trial in trials} == expected_widths


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SWEEP_FILE.replace("      algo.sigma2", "\talgo.sigma2"), "line 9"),
        (SWEEP_FILE.replace("optimizer.lr", "algo.sigma2"), "duplicate key"),
        (SWEEP_FILE.replace("0.1,0.01", "interval(0.1, 1.0)"), "algo.sigma2 is a continuous range"),
        (SWEEP_FILE.replace("0.1,0.01", "[]"), "no values for algo.sigma2"),
        (SWEEP_FILE.replace("0.1,0.01", "0.1 0.01"), "algo.sigma2=0.1 0.01 is not a number"),
        (SWEEP_FILE.replace("0.1,0.01", "range(1, 1000000000)"), "the limit is 1,000,000"),
        (SWEEP_FILE.replace("hydra:", "seeds: 0\nhydra:"), "seeds=0"),
        (SWEEP_FILE + "      env:\n", "env has an empty value"),
        (SWEEP_FILE + "      stop.patience: 1,2\n", "renamed to stop.target_streak"),
        (add_sweeper_line("n_trials: 2"), "n_trials=2 would have no effect"),
        (add_sweeper_line("direction: minimize"), "would pick the worst"),
        (add_sweeper_line("objectve: x"), "hydra.sweeper.objectve"),
        (add_sweeper_line("objective: mean_return"), "renamed to return_auc"),
        (add_sweeper_line("when: {algo=ess: {algo.episodes: 2}}"), "ess is unknown"),
        (add_sweeper_line("when: {algo.x=1: {algo.episodes: 2}}"), "no setting algo.x"),
        (add_sweeper_line("when: {algo.replay=1: {algo.episodes: 2}}"), "algo.reuse_rollouts"),
        (add_sweeper_line("when: {algo=es: {algo.replay: 2}}"), "algo.reuse_rollouts"),
        (add_sweeper_line("when: {algo=es: {optimizer: sgd}}"), "cannot set optimizer"),
        (add_sweeper_line("when: {algo=es: 3}"), "must be a mapping"),
        (add_sweeper_line("tune: true"), "needs a sampler"),
        (add_sweeper_line("rungs: [1.5]"), "rungs"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_error_in_a_sweep_file_is_reported_by_name(content, message):
    Path("custom.yaml").write_text(content)
    with pytest.raises(ConfigError, match=message):
        create_plan("custom")


@pytest.mark.parametrize(
    ("objective", "steps", "expected_score"),
    [
        ("final_return", 100, 7),
        ("return_auc", 100, (10 * 2 + 10 * 9 + 10 * 1 + 10 * 8 + 10 * 9 + 50 * 7) / 100),
        ("return_auc", 25, (10 * 2 + 10 * 9 + 5 * 1) / 25),
        ("steps_to_target", 100, 40),
        ("steps_to_target", 35, 70),
    ],
)
def test_objective_matches_a_worked_example(objective, steps, expected_score):
    evaluation_steps = np.array([10.0, 20, 30, 40])
    run = Run(
        path=Path(),
        settings={"stop.target_return": 8, "stop.target_streak": 2},
        summary={"env_steps": 50, "final_return": 7},
        failure=None,
        iterations=evaluation_steps,
        env_steps=evaluation_steps,
        seconds=evaluation_steps,
        eval_returns=np.array([9.0, 1, 8, 9]),
        untrained_return=2,
    )
    assert Objective(objective, steps).compute_score(run) == pytest.approx(expected_score)


def test_tpe_learns_even_if_every_trial_could_start_at_once():
    optimum = 0.8
    plan = create_sampler_plan("tpe", "hydra.sweeper.n_trials=40")
    assert plan.sweeper.sampler["constant_liar"]
    study = OptunaStudy(plan)
    running_numbers = []
    errors = []
    max_concurrency = 0
    for proposal in study.generate_trials({}):
        if proposal is None:
            number = running_numbers.pop(0)
            study.finish_trial(number, TrialState.COMPLETE, -errors[number])
            continue
        running_numbers.append(proposal.number)
        errors.append(abs(proposal.params["algo.sigma2"] - optimum))
        max_concurrency = max(max_concurrency, len(running_numbers))

    random_study = OptunaStudy(create_sampler_plan("random", "hydra.sweeper.n_trials=40"))
    random_errors = [
        abs(proposal.params["algo.sigma2"] - optimum)
        for proposal in random_study.generate_trials({})
    ]
    assert errors[:10] == random_errors[:10]
    assert np.mean(errors[10:]) < 0.75 * np.mean(random_errors[10:])
    assert len(errors) == 40
    assert max_concurrency >= 10


@pytest.mark.parametrize(
    ("pruner", "expected_values"), [("Wilcoxon", [1, 5, 0]), ("Median", [1, 3, 2])]
)
def test_pruner_receives_per_seed_scores_or_running_means(pruner, expected_values):
    override = f"++hydra.sweeper.pruner={{_target_:optuna.pruners.{pruner}Pruner}}"
    study = OptunaStudy(create_sampler_plan("random", "seeds=3", override))
    proposal = next(study.generate_trials({}))
    scores = [1, 5, 0]
    for seed_count in (1, 2, 3):
        study.report_scores(proposal.number, scores[:seed_count])
    assert study.reported_values[0] == dict(enumerate(expected_values))


def test_sampler_without_its_package_is_rejected(monkeypatch):
    monkeypatch.setitem(sys.modules, "cmaes", None)
    with pytest.raises(ConfigError, match=r"needs cmaes.*pip install '.\[cmaes\]'"):
        OptunaStudy(create_sampler_plan("cmaes"))


@pytest.mark.parametrize("algorithms", ["ppo,adaptive_ppo", "adaptive_ppo,ppo"])
def test_objective_steps_default_to_the_largest_budget(algorithms):
    assert create_plan("config", f"algo={algorithms}").objective.steps == 100_000


def test_small_objective_steps_shorten_the_evaluation_interval():
    plan = create_plan("config", "env=pendulum", "hydra.sweeper.objective_steps=4000")
    assert plan.reference_settings.eval.max_interval_steps == 200


@pytest.mark.parametrize(
    ("arguments", "expected_grid"),
    [
        ("algo=ppo,es algo.sigma2=0.1,0.01", ["ppo", "es 0.1", "es 0.01"]),
        ("algo=ppo,es algo.sigma2=0.1 algo.clip=0.3", ["ppo", "es"]),
        ("algo=ppo,pbt algo.exploit_every=2", ["ppo", "pbt"]),
        ("algo=ppo,es_ppo es_optimizer=sgd es_optimizer.lr=0.1", ["ppo", "es_ppo"]),
        ("optimizer=adam,sgd optimizer.momentum=0.5", ["adam", "sgd"]),
        ("algo=ppo,es network.initial_std=0.5,1.0", ["ppo 0.5", "ppo 1.0", "es"]),
        ("algo=ppo,es_ppo es_optimizer=sgd,adam", ["ppo", "es_ppo sgd", "es_ppo adam"]),
        ("algo=es optimizer=adam,sgd optimizer.momentum=0.5,0.9", ["adam", "sgd 0.5", "sgd 0.9"]),
    ],
)
def test_setting_is_swept_only_where_it_applies(arguments, expected_grid):
    assert list_grid("config", "env=pendulum", *arguments.split()) == expected_grid


def test_setting_that_the_preset_omits_can_be_fixed_for_some_algorithms():
    plan = create_plan("config", "env=pendulum", "algo=ppo,es", "algo.strategy=pgpe")
    settings = {trial.params["algo"]: trial.settings for trial in plan.iter_valid_trials()}
    assert settings.keys() == {"ppo", "es"}
    assert settings["es"].algo.strategy == "pgpe"


@pytest.mark.parametrize("override", ["algo.sigma=0.1", "algo.sigma=0.1,0.2", "es_optimizer=sgd"])
def test_setting_that_applies_nowhere_is_rejected(override):
    with pytest.raises(ConfigError, match=f"{override.partition('=')[0]}.* would have no effect"):
        create_plan("config", "algo=ppo,es", override)


def test_conditions_override_params_and_the_command_line_overrides_both():
    Path("custom.yaml").write_text(CONDITIONAL_SWEEP_FILE)
    es_grid = ["0.03 rank", "0.03 none 0.1", "0.03 none 0.2"]
    assert list_grid("custom") == ["ppo 0.001", "ppo 0.002", *(f"es {row}" for row in es_grid)]
    assert list_grid("custom", "algo=es") == es_grid
    assert list_grid("custom", "algo=es", "algo.sigma2=0.5", "optimizer.lr=0.1") == ["rank", "none"]


def test_tuning_starts_with_each_algorithms_defaults_and_samples_only_valid_trials():
    plan = create_plan("tune", "env=Pendulum-v1")
    proposals = OptunaStudy(plan).generate_trials({})
    for algorithm in ("adaptive_ppo", "ppo", "es_ppo", "max_ppo", "alt_ppo", "pbt", "es"):
        expected_settings = compose_settings(f"algo={algorithm}", "env=Pendulum-v1")
        assert plan.build_settings(next(proposals).params) == expected_settings
    first_proposal = next(OptunaStudy(plan).generate_trials({}))
    assert plan.build_settings(first_proposal.params) == compose_settings("env=Pendulum-v1")
    assert len(list(plan.iter_valid_trials())) == 107


def test_overrides_narrow_and_extend_a_builtin_space():
    overrides = ["algo.gamma=0.9", "optimizer.lr=0.1,0.2", "algo.value_coef=interval(0.1,1.0)"]
    dimensions = create_plan("tune", "env=pendulum", "algo=ppo", *overrides).space.get_dimensions(
        {}
    )
    assert "algo.gamma" not in dimensions
    assert dimensions["optimizer.lr"].get_endpoints() == [0.1, 0.2]
    assert {"algo.value_coef", "algo.clip", "network.initial_std"} <= set(dimensions)
    assert "network.initial_std" not in create_plan("tune", "env=acrobot", "algo=ppo").space.keys


def create_scaler(*overrides, can_shorten=True):
    plan = create_plan("tune", "env=pendulum", "algo=ppo", *overrides)
    cost_model = RunCostModel(
        settings=plan.reference_settings,
        iteration_steps=1024,
        probe_step_count=700,
        time_limit=200,
        first_episode_length=200,
    )
    return BudgetScaler(plan, cost_model, can_shorten=can_shorten), cost_model


def test_runs_are_shortened_until_40_fit_but_not_below_8_iterations():
    scaler, cost_model = create_scaler("hydra.sweeper.timeout=600")

    def scale_to_speed(steps_per_second):
        estimate = TimeEstimate(steps_per_second=steps_per_second, seconds_left=600, job_count=2)
        return scaler.compute_train_steps(estimate)

    run_steps = cost_model.estimate_steps(scale_to_speed(2000))
    assert 40 <= 2000 * 600 * 2 / run_steps < 44
    assert scale_to_speed(10) == 8200
    assert scale_to_speed(1e9) == cost_model.settings.stop.max_env_steps


@pytest.mark.parametrize("can_shorten", [True, False])
def test_timeout_that_is_too_short_is_rejected_with_one_that_suffices(can_shorten):
    def check_timeout(timeout):
        scaler, _ = create_scaler(f"hydra.sweeper.timeout={timeout}", can_shorten=can_shorten)
        scaler.check_timeout(
            TimeEstimate(steps_per_second=1000, seconds_left=timeout - 10, job_count=1)
        )

    with pytest.raises(ConfigError, match="timeout=60 is too short") as error_info:
        check_timeout(60)
    check_timeout(int(re.search(r"at least hydra.sweeper.timeout=(\d+)", str(error_info.value))[1]))


def test_huge_holdout_seed_count_is_rejected():
    with pytest.raises(ConfigError, match="holdout_seeds=1000000000"):
        create_plan("tune", "hydra.sweeper.holdout_seeds=1000000000")


def test_plain_trials_are_resolved_without_omegaconf_to_the_same_values():
    space = create_plan("config", "algo=es", "network.hidden=[],[8]", "optimizer.lr=0.1,1e-5").space
    with mock.patch.object(search_space, "OmegaConf", None):
        values = [space.resolve_values(params, seed=3) for params in space.build_grid()]
    with mock.patch.object(search_space, "_assign_plain_values", return_value=None):
        assert values == [space.resolve_values(params, seed=3) for params in space.build_grid()]


def test_dry_run_counts_runs_and_steps_and_reports_invalid_trials():
    overrides = ["algo=ppo,es", "algo.sigma2=0.1,0", "stop.max_env_steps=100,300", "seeds=2"]
    plan = create_plan("config", "env=pendulum", *overrides)
    text = format_dry_run(plan, is_run_length_scaled=False)
    assert "6 trials: 8 runs left, with 1,600 training steps." in text
    assert text.count("algo.sigma2=0 is invalid") == 2
    assert not list(Path().iterdir())


def test_user_algorithm_is_tuned_around_its_defaults(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    dimensions = create_plan("tune", "env=pendulum", "algo=elite_es").space.get_dimensions({})
    assert {key: str(dimension) for key, dimension in dimensions.items()} == {
        "algo.sigma2": "0.000333 to 0.3 on a log scale",
        "algo.population": "[8,16,32,64,128]",
        "algo.elites": "[2,4,8]",
    }


def test_tune_file_in_the_checkout_still_implies_groups(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert store_config_file("tune", None) in CONFIGS_WITH_IMPLIED_GROUPS


def test_default_directory_is_a_hash_of_the_overrides_that_affect_results():
    digest = hashlib.sha256(b"algo=ppo,es\nenv=pendulum").hexdigest()[:8]
    config = compose_config(["env=pendulum", "workers=2", "algo=ppo,es"], is_multirun=True)
    assert config.hydra.sweep.dir == f"multirun/sweep_{digest}"
