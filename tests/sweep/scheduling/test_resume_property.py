"""A sweep that is interrupted at random points proposes the trials of an uninterrupted one.

The runner, the schedulers, the study and the trial files are real. Only training is simulated.
"""

import dataclasses
import math
import random
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from hybrid_search.analysis.constraints import Feasibility
from hybrid_search.config.compose import compose_config
from hybrid_search.config.hydra_compat import enter_multirun
from hybrid_search.errors import ConfigError
from hybrid_search.sweep import runner
from hybrid_search.sweep.commands import plan_sweep
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.plugins import install_defaults
from hybrid_search.sweep.results import trial_params
from hybrid_search.sweep.results.run_status import RunStatus
from hybrid_search.sweep.results.trial import TrialState
from hybrid_search.sweep.scheduling.budget_usage import BudgetUsage
from hybrid_search.sweep.scheduling.study import OptunaStudy

pytestmark = [
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
    pytest.mark.filterwarnings("ignore:Wilcoxon"),
]

RUN_STEPS = 100_000
TRIAL_COUNT = 16
FAILURE_PROBABILITY = 0.04
CONTINUOUS_SPACE = ("algo.sigma2=tag(log,interval(0.01,1))", "optimizer.lr=interval(0.001,0.1)")
DISCRETE_SPACE = ("algo.sigma2=0.01,0.03,0.1,0.3", "optimizer.lr=0.001,0.003,0.01")


def build_sampler_config(name, **arguments):
    return {"_target_": f"optuna.samplers.{name}Sampler", **arguments}


def build_pruner_config(name, **arguments):
    return {"_target_": f"optuna.pruners.{name}Pruner", **arguments}


SAMPLERS = {
    "grid": build_sampler_config("Grid"),
    "brute_force": build_sampler_config("BruteForce"),
    "random": build_sampler_config("Random"),
    "tpe": build_sampler_config("TPE", n_startup_trials=4, multivariate=False),
    "multivariate_tpe": build_sampler_config("TPE", n_startup_trials=4, multivariate=True),
    "qmc": build_sampler_config("QMC", scramble=True),
    "cmaes": build_sampler_config("CmaEs", popsize=4),
    "nsgaii": build_sampler_config("NSGAII", population_size=4),
    "nsgaiii": build_sampler_config("NSGAIII", population_size=4),
    "partial_fixed": build_sampler_config(
        "PartialFixed",
        fixed_params={"optimizer.lr": 0.01},
        base_sampler=build_sampler_config("QMC"),
    ),
    "gp": build_sampler_config("GP", n_startup_trials=4),
}
EARLY_STOPPING = {
    "none": {},
    "halving": {"halving": True, "rungs": [0.2, 0.5]},
    "median": {"pruner": build_pruner_config("Median", n_startup_trials=2)},
    "percentile": {"pruner": build_pruner_config("Percentile", percentile=75, n_startup_trials=2)},
    "successive_halving": {"pruner": build_pruner_config("SuccessiveHalving", reduction_factor=2)},
    "hyperband": {"pruner": build_pruner_config("Hyperband", reduction_factor=2)},
    "patient": {
        "pruner": build_pruner_config(
            "Patient", wrapped_pruner=build_pruner_config("SuccessiveHalving"), patience=0
        )
    },
    "threshold": {"pruner": build_pruner_config("Threshold", lower=-2.0)},
    "wilcoxon": {"pruner": build_pruner_config("Wilcoxon", p_threshold=0.3, n_startup_steps=1)},
}
QUICK_CASES = [
    ("grid", "threshold"),
    ("grid", "successive_halving"),
    ("brute_force", "median"),
    ("random", "hyperband"),
    ("tpe", "halving"),
    ("multivariate_tpe", "successive_halving"),
    ("qmc", "wilcoxon"),
    ("cmaes", "none"),
    ("cmaes", "halving"),
    ("nsgaii", "patient"),
    ("nsgaiii", "halving"),
    ("partial_fixed", "percentile"),
]


@pytest.fixture(scope="module")
def manifests():
    """Compose each search space once, since that takes longer than a simulated sweep."""
    install_defaults()
    manifests_by_space = {}
    for space in (CONTINUOUS_SPACE, DISCRETE_SPACE):
        # With `allow_overshoot`, no worker is needed to check that an iteration fits the budget.
        stop_overrides = [f"stop.max_env_steps={RUN_STEPS}", "stop.allow_overshoot=true"]
        overrides = ["algo=es", "seeds=4", *stop_overrides, *space]
        config = compose_config([*overrides, "hydra/sweeper/sampler=random"], is_multirun=True)
        with enter_multirun(config) as hydra_context:
            manifest = plan_sweep(config, hydra_context.config_loader, overrides).manifest
        manifests_by_space[space] = manifest
    return manifests_by_space


def create_plan(manifests, sampler, seed=0, space=None, **sweeper_values):
    """Return a plan whose sampler has no seed, and therefore takes it from the sweep's id."""
    is_exhaustive = sampler in ("grid", "brute_force")
    manifest = manifests[space or (DISCRETE_SPACE if is_exhaustive else CONTINUOUS_SPACE)]
    trial_count = None if sampler == "grid" else TRIAL_COUNT
    sampler_config = SAMPLERS.get(sampler, {"name": sampler, "seed": None})
    sweeper = manifest.sweeper | {"sampler": sampler_config, "n_trials": trial_count}
    sweeper |= sweeper_values
    manifest = dataclasses.replace(manifest, id=f"{seed:08x}", sweeper=sweeper)
    return SweepPlan(manifest, sweeper, Path("sweep").absolute(), None)


def compute_score(params):
    return -abs(math.log(params["algo.sigma2"] / 0.1)) - 30 * abs(params["optimizer.lr"] - 0.02)


class SimulatedSweep:
    """Stands in for the dispatcher, with one job, and keeps the runs across restarts.

    Attributes:
        completed_jobs: The trial's parameters, the seed and the target of each completed job.
        restart_count: The number of interruptions.
    """

    has_trained = False

    def __init__(self, plan, directory, interrupt_probability, seed):
        self.completed_jobs = []
        self.restart_count = 0
        self._plan = plan
        self._directory = Path(directory).absolute()
        self._interrupt_probability = interrupt_probability
        self._rng = random.Random(seed)
        self._progress_by_run = {}

    def run_to_end(self):
        """Restart the sweep until it ends, and return each trial's parameters and state."""
        plan = self._plan
        plan.directory = self._directory
        executor = SimpleNamespace(max_jobs=1, is_local=True, probe_step_count=0)
        executors = SimpleNamespace(local=executor, training=executor)
        exporter = mock.Mock(initial_params={}, initial_pruned_numbers=[])
        with (
            mock.patch.object(runner, "Dispatcher", self._attach),
            mock.patch.object(runner, "StudyExporter", return_value=exporter),
            mock.patch.object(runner, "outputs"),
            mock.patch("os.fsync"),
        ):
            while True:
                usage = BudgetUsage(plan, time.time(), is_new=True)
                sweep_runner = runner.SweepRunner(plan, executors, usage, quiet=True)
                try:
                    sweep_runner.run_trials(save_manifest=False)
                except KeyboardInterrupt:
                    self.restart_count += 1
                    continue
                trials = sweep_runner.summary.trials.values()
                return [(trial.params, trial.state) for trial in trials]

    def load_runs(self, trial):
        for seed in trial.seeds:
            self._load_run(trial, seed)

    def run_scheduler(self, scheduler, prefetch=None):
        while request := scheduler.get_next_request():
            trial = request.trial
            run_key = (trial.subdir, request.seed)
            trial.in_flight[request.seed] = request.target_progress
            if prefetch:
                prefetch()
            self._interrupt_at_random()
            (self._directory / trial.subdir / f"seed-{request.seed}").mkdir(
                parents=True, exist_ok=True
            )
            start_progress = self._progress_by_run.get(run_key, 0)
            self._progress_by_run[run_key] = (start_progress + request.target_progress) / 2
            self._interrupt_at_random()
            self._progress_by_run[run_key] = request.target_progress
            self.completed_jobs.append((trial.params, request.seed, request.target_progress))
            self._interrupt_at_random()
            del trial.in_flight[request.seed]
            self._load_run(trial, request.seed)
            scheduler.on_trial_result(trial)

    def _attach(self, plan, store, executor, budget, callback):
        self._budget = budget
        return self

    def _interrupt_at_random(self):
        if self._rng.random() < self._interrupt_probability:
            raise KeyboardInterrupt

    def _load_run(self, trial, seed):
        progress = self._progress_by_run.get((trial.subdir, seed))
        if progress is None:
            return
        run_rng = random.Random(f"{trial.number} {seed}")
        if progress == 1 and run_rng.random() < FAILURE_PROBABILITY:
            trial.failures[seed] = "diverged"
            progress = 0.9
        score = compute_score(trial.params) + random.Random(f"{seed} {trial.number}").gauss(0, 0.5)
        final_score = score if progress == 1 else None
        passed_rungs = [rung for rung in self._plan.rungs if rung <= progress]
        objective = self._plan.objective
        learning_rate = trial.params["optimizer.lr"]
        feasibility = Feasibility(dict.fromkeys(objective.constraints, learning_rate))
        has_secondary_score = objective.secondary and progress == 1
        status = RunStatus(
            progress=progress,
            intermediate_values=tuple(score - 1 + rung for rung in passed_rungs),
            intermediate_secondary_values=(learning_rate,) * len(passed_rungs),
            intermediate_feasibilities=(feasibility,) * len(passed_rungs),
            secondary_score=learning_rate if has_secondary_score else None,
            feasibility=feasibility,
            env_steps=round(progress * RUN_STEPS),
            total_steps=round(progress * RUN_STEPS),
            seconds=progress,
            projected_steps=RUN_STEPS,
            projected_seconds=1,
            score=final_score,
            final_return=final_score,
            smoothed_score=final_score,
        )
        self._budget.update_run(trial.runs.get(seed), status)
        trial.runs[seed] = status


def check_interruptions_change_nothing(plan, seed, interrupt_probability):
    uninterrupted = SimulatedSweep(plan, f"uninterrupted_{seed}", 0, seed)
    interrupted = SimulatedSweep(plan, f"interrupted_{seed}", interrupt_probability, seed)
    expected_trials = uninterrupted.run_to_end()
    assert interrupted.run_to_end() == expected_trials
    assert interrupted.completed_jobs == uninterrupted.completed_jobs
    assert interrupted.restart_count > 0
    return expected_trials


@pytest.mark.parametrize(("sampler", "early_stopping"), QUICK_CASES)
def test_interrupted_sweep_equals_uninterrupted_one(manifests, sampler, early_stopping):
    plan = create_plan(manifests, sampler, **EARLY_STOPPING[early_stopping])
    trials = check_interruptions_change_nothing(plan, seed=0, interrupt_probability=0.05)
    if plan.sweeper.pruner:
        assert TrialState.PRUNED in [state for _, state in trials]


@pytest.mark.parametrize(
    ("sampler", "early_stopping", "objective"),
    [
        ("tpe", "median", "final_return"),
        ("nsgaii", "halving", ["final_return", "info.lr"]),
        pytest.param("tpe", "halving", "final_return", marks=pytest.mark.slow),
        pytest.param("gp", "none", ["final_return", "info.lr"], marks=pytest.mark.slow),
    ],
)
def test_interruptions_change_no_constrained_sweep(manifests, sampler, early_stopping, objective):
    sweeper_values = {"objective": objective, "constraints": "info.lr>=0.05"}
    if sampler == "gp":
        sweeper_values["n_trials"] = 6
    plan = create_plan(manifests, sampler, **EARLY_STOPPING[early_stopping], **sweeper_values)
    trials = check_interruptions_change_nothing(plan, seed=0, interrupt_probability=0.05)
    if plan.rungs:
        finalists = [params for params, state in trials if state == TrialState.COMPLETE]
        assert min(params["optimizer.lr"] for params in finalists) >= 0.05


def test_sampler_moves_to_the_feasible_region(manifests):
    """The best learning rate is 0.02, and 30% of the range satisfies the constraint."""
    feasible_counts = []
    for constraints in (None, "info.lr>=0.07"):
        plan = create_plan(manifests, "tpe", n_trials=30, constraints=constraints)
        trials = SimulatedSweep(plan, f"sweep_{len(feasible_counts)}", 0, 0).run_to_end()
        feasible_counts.append(sum(params["optimizer.lr"] >= 0.07 for params, _ in trials[10:]))
    assert feasible_counts[0] < 10 < feasible_counts[1]


@pytest.mark.slow
@pytest.mark.parametrize("early_stopping", EARLY_STOPPING)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_interruptions_change_no_sampler_or_pruner(manifests, sampler, early_stopping):
    # Every restart fits a Gaussian process for each stored trial.
    seeds, trial_count = ([1], {"n_trials": 7}) if sampler == "gp" else ([1, 2], {})
    for seed in seeds:
        sweeper_values = EARLY_STOPPING[early_stopping] | trial_count
        plan = create_plan(manifests, sampler, seed, **sweeper_values)
        check_interruptions_change_nothing(plan, seed, interrupt_probability=0.06)


@pytest.mark.parametrize("early_stopping", ["none", "halving", "median"])
def test_interruptions_do_not_change_how_a_step_budget_is_spent(manifests, early_stopping):
    budget = {"n_trials": None, "max_env_steps": 25 * RUN_STEPS}
    plan = create_plan(manifests, "qmc", **EARLY_STOPPING[early_stopping], **budget)
    check_interruptions_change_nothing(plan, seed=0, interrupt_probability=0.1)


@pytest.mark.parametrize("space", [CONTINUOUS_SPACE, DISCRETE_SPACE])
def test_interruptions_do_not_change_the_runs_of_noisy_gp(manifests, space):
    sweeper_values = {"max_env_steps": 14 * RUN_STEPS, "n_trials": None}
    plan = create_plan(manifests, "noisy_gp", space=space, **sweeper_values)
    check_interruptions_change_nothing(plan, seed=0, interrupt_probability=0.1)


def test_interruptions_do_not_change_the_default_and_startup_trials(manifests):
    budget = {"n_trials": None, "max_env_steps": 12 * RUN_STEPS}
    plan = create_plan(manifests, "tpe", **EARLY_STOPPING["halving"], **budget)
    plan.default_params = [{"algo.sigma2": 0.5, "optimizer.lr": 0.01}]
    trials = check_interruptions_change_nothing(plan, seed=0, interrupt_probability=0.3)
    assert trials[0][0] == plan.default_params[0]


def sample_concurrently(plan, stored_count=0):
    """Sample with four jobs that end in random order, restarting at trial `stored_count`."""
    rng = random.Random(0)
    params_by_trial = {}
    running_numbers = []
    study = OptunaStudy(plan)
    proposals = study.generate_trials({})
    directory = Path(f"sweep_{stored_count}")

    def finish_trial(number):
        study.finish_trial(number, TrialState.COMPLETE, compute_score(params_by_trial[number]))

    while len(params_by_trial) < plan.trial_count:
        proposal = next(proposals) if len(running_numbers) < 4 else None
        if proposal is None:
            finish_trial(running_numbers.pop(rng.randrange(len(running_numbers))))
            continue
        trial_params.write_trial_params(directory, *proposal)
        params_by_trial[proposal.number] = proposal.params
        running_numbers.append(proposal.number)
        if len(params_by_trial) == stored_count:
            study = OptunaStudy(plan)
            stored_numbers = trial_params.load_running_numbers(directory)
            proposals = study.generate_trials(dict(params_by_trial), stored_numbers)
            for number in params_by_trial:
                assert next(proposals).params == params_by_trial[number]
                if number not in running_numbers:
                    finish_trial(number)
    return params_by_trial


@pytest.mark.parametrize("sampler", ["cmaes", "nsgaii", "multivariate_tpe"])
def test_sampler_state_survives_with_concurrent_jobs(manifests, sampler):
    plan = create_plan(manifests, sampler, n_trials=30)
    assert sample_concurrently(plan, stored_count=22) == sample_concurrently(plan)


def sample_sequentially(plan, stored_params=()):
    study = OptunaStudy(plan)
    sampled_params = []
    for proposal in study.generate_trials(dict(enumerate(stored_params))):
        study.finish_trial(proposal.number, TrialState.COMPLETE, compute_score(proposal.params))
        sampled_params.append(proposal.params)
    return sampled_params


def test_sampler_learns_from_stored_trials_that_it_would_not_have_sampled(manifests):
    stored_params = sample_sequentially(create_plan(manifests, "brute_force", seed=1))[:7]
    all_params = sample_sequentially(create_plan(manifests, "brute_force", seed=2), stored_params)
    assert all_params[:7] == stored_params
    assert len(all_params) == len({tuple(params.values()) for params in all_params}) == 12


def test_unseeded_sweeps_sample_different_trials(manifests):
    plans = [create_plan(manifests, "random", seed) for seed in (1, 2)]
    assert sample_sequentially(plans[0]) != sample_sequentially(plans[1])


def test_sampler_that_cannot_sample_the_space_is_a_config_error(manifests):
    with pytest.raises(ConfigError, match=r"cannot sample hydra\.sweeper\.params"):
        sample_sequentially(create_plan(manifests, "brute_force", space=CONTINUOUS_SPACE))
