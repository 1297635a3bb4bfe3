"""The Optuna study that samples each trial's parameters and decides which trials are pruned.

The study is kept in memory. Samplers and pruners keep state in system attributes, in their own
attributes and in their generators, and some of it is pickled. None of it is stored: every start
repeats the calls that Optuna received for the stored trials, which restores all of it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, override

import optuna

from hybrid_search.analysis.constraints import Feasibility
from hybrid_search.analysis.objectives import get_tie_break_key
from hybrid_search.errors import ConfigError
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.optuna_export import get_study_directions
from hybrid_search.sweep.results.trial import TrialState
from hybrid_search.sweep.scheduling.samplers import (
    ReplayingSampler,
    create_pruner,
    create_sampler,
    get_sampler_seed,
)
from hybrid_search.sweep.space.dimension import TrialParams
from hybrid_search.sweep.space.startup_trials import sample_near_defaults

_NON_ADAPTIVE_SAMPLERS = (optuna.samplers.RandomSampler, optuna.samplers.QMCSampler)
_DEFAULT_STARTUP_TRIALS = 10
_MIN_CONCURRENT_TRIALS = 2
_STUDY_NAME = "sweep"
"""`HyperbandPruner` assigns trials to brackets by a hash of the name, so it is constant."""
_INFEASIBLE_PENALTY = 1e300
"""The magnitude that a pruner sees for an infeasible trial. Percentiles of infinities are NaN."""


class TrialProposal(NamedTuple):
    """A trial to create.

    Attributes:
        number: The trial's number.
        params: Its parameters.
        running_numbers: The trials whose results the sampler did not have when it sampled this one.
    """

    number: int
    params: TrialParams
    running_numbers: Sequence[int] = ()


class _TrialResult(NamedTuple):
    state: TrialState
    value: float | None
    secondary_value: float | None
    feasibility: Feasibility | None


class _AskTellStudy(optuna.Study):
    """A study that a sampler can stop outside `optimize`, as `BruteForceSampler` does."""

    is_stopped = False

    @override
    def stop(self) -> None:
        self.is_stopped = True


class OptunaStudy:
    """Proposes a sweep's trials, and passes their results to the sampler and the pruner.

    Args:
        plan: The sweep's plan.

    Attributes:
        has_pruner: Whether `hydra.sweeper.pruner` is set.
        reported_values: By trial number and seed index, the values reported to the pruner.

    Raises:
        ConfigError: If the sampler or the pruner cannot be created.
    """

    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        self.has_pruner = bool(plan.sweeper.pruner)
        self.reported_values: dict[int, dict[int, float]] = {}
        pruner = create_pruner(plan.sweeper.pruner)
        sampler = create_sampler(plan)
        self._is_adaptive = not isinstance(sampler, _NON_ADAPTIVE_SAMPLERS)
        self._sampler = ReplayingSampler(sampler)
        self._storage = optuna.storages.InMemoryStorage()
        directions = get_study_directions(plan.objective)
        self._study_id = self._storage.create_new_study(directions, _STUDY_NAME)
        self._study = _AskTellStudy(
            study_name=_STUDY_NAME, storage=self._storage, sampler=self._sampler, pruner=pruner
        )
        self._running_trials: dict[int, optuna.Trial] = {}
        self._finished_count = 0
        self._prune_decisions: dict[int, bool] = {}
        # By trial number, the last stored trial that was sampled without that trial's result.
        self._last_concurrent_numbers: dict[int, int] = {}
        self._deferred_results: dict[int, _TrialResult] = {}

    def generate_trials(
        self,
        known_params: Mapping[int, TrialParams],
        running_numbers: Mapping[int, Sequence[int]] | None = None,
    ) -> Iterator[TrialProposal | None]:
        """Yield the sweep's trials in order, sampling each one only when it is requested.

        Pass each stored trial's scores and result to the study before requesting the next trial.

        Args:
            known_params: By number, the parameters of the trials that were created before.
            running_numbers: By number, the `TrialProposal.running_numbers` of those trials.

        Yields:
            The next trial, or None if the sampler needs another result first.

        Raises:
            ConfigError: If the sampler does not support the search space.
        """
        plan = self._plan
        first_new_number = max(known_params, default=-1) + 1
        # A sweep that has all of its trials never needs the sampler's state again.
        uses_sampler = not (plan.is_grid or plan.is_noisy_gp)
        is_sampling = uses_sampler and first_new_number < plan.trial_count
        if not is_sampling:
            self._study.sampler = optuna.samplers.RandomSampler()
        for number, earlier_numbers in sorted((running_numbers or {}).items()):
            if number in known_params:
                self._last_concurrent_numbers |= dict.fromkeys(earlier_numbers, number)

        # Optuna's grid sampler is not used: it scans all trials for each one, and can repeat them.
        preset_params = plan.grid or list(self._generate_startup_params())
        unused_preset_keys = set(map(get_tie_break_key, preset_params))
        known_keys = set(map(get_tie_break_key, known_params.values()))
        queued_params = (
            params for params in preset_params if get_tie_break_key(params) not in known_keys
        )
        for number in itertools.count():
            is_new = number >= first_new_number
            while is_new and number < plan.trial_count and self._must_wait_for_results():
                yield None
            params = known_params[number] if number in known_params else next(queued_params, None)
            is_exhausted = params is None if plan.is_grid else number >= plan.trial_count
            if is_new and (is_exhausted or self._study.is_stopped):
                return
            proposal = None
            if params is None:
                proposal = None if plan.is_grid else self._sample_trial(number, {})
            elif is_sampling and get_tie_break_key(params) not in unused_preset_keys:
                proposal = self._sample_trial(number, params)
            else:
                unused_preset_keys.discard(get_tie_break_key(params))
                self._running_trials[number] = self._add_running_trial(params)
                proposal = TrialProposal(number, params)
            self._release_results(number)
            if proposal:
                yield proposal

    def report_scores(
        self, number: int, scores: Sequence[float], feasibilities: Sequence[Feasibility] = ()
    ) -> None:
        """Report those of a trial's `scores`, one per seed, that the pruner does not have yet.

        `WilcoxonPruner` pairs seeds, so it gets each score. Other pruners get the running mean.
        The pruner is consulted exactly once after each seed but the last, also for a stored trial,
        because that is when `SuccessiveHalvingPruner` records a rung.

        Only `WilcoxonPruner` knows constraints: it compares with the best feasible trial. For the
        others, the mean is the worst possible while the seeds' `feasibilities` violate one.
        """
        if not self.has_pruner:
            return
        is_paired = isinstance(self._study.pruner, optuna.pruners.WilcoxonPruner)
        reported_values = self.reported_values.setdefault(number, {})
        for step in range(len(reported_values), len(scores)):
            optuna_trial = self._running_trials[number]
            reported_values[step] = scores[step] if is_paired else fmean(scores[: step + 1])
            value = reported_values[step]
            if not (is_paired or Feasibility.from_runs(feasibilities[: step + 1]).is_feasible):
                value = self._plan.objective.to_maximized(-_INFEASIBLE_PENALTY)
            optuna_trial.report(value, step)
            if step + 1 < len(self._plan.seeds):
                self._prune_decisions[number] = optuna_trial.should_prune()

    def should_prune(self, number: int) -> bool:
        """Return whether the pruner stops the trial, given the scores reported so far."""
        return self._prune_decisions.get(number, False)

    def finish_trial(
        self,
        number: int,
        state: TrialState,
        value: float | None,
        secondary_value: float | None = None,
        feasibility: Feasibility | None = None,
    ) -> None:
        """Tell the sampler a trial's result. Later calls for the same trial are ignored.

        Args:
            number: The trial's number.
            state: How it ended.
            value: Its objective value, in the objective's own direction.
            secondary_value: The same for the second objective, if there is one.
            feasibility: Its constrained metrics, if there are any.
        """
        if number in self._last_concurrent_numbers:
            result = _TrialResult(state, value, secondary_value, feasibility)
            self._deferred_results.setdefault(number, result)
        elif optuna_trial := self._running_trials.pop(number, None):
            self._finished_count += 1
            for name, violation in (feasibility or Feasibility()).violations.items():
                optuna_trial.set_constraint(name, violation)
            values = [item for item in (value, secondary_value) if item is not None]
            final_values = values if state == TrialState.COMPLETE else None
            self._study.tell(optuna_trial, final_values, state.to_optuna())

    def _release_results(self, created_number: int) -> None:
        """Tell the results that were deferred until the trial `created_number` was replayed."""
        for number, last_number in list(self._last_concurrent_numbers.items()):
            if last_number <= created_number:
                del self._last_concurrent_numbers[number]
                if result := self._deferred_results.pop(number, None):
                    self.finish_trial(number, *result)

    def _sample_trial(self, number: int, stored_params: TrialParams) -> TrialProposal:
        """Sample a new trial, or replay the sampling of one that has `stored_params`."""
        space = self._plan.space
        running_numbers = sorted(self._running_trials)
        self._sampler.stored_params = space.to_optuna(stored_params).params if stored_params else {}
        self._running_trials[number] = self._study.ask()
        try:
            params = space.suggest_params(self._running_trials[number])
        except ValueError as error:
            raise ConfigError(
                f"hydra.sweeper.sampler cannot sample hydra.sweeper.params: {error}"
            ) from None
        return TrialProposal(number, stored_params or params, running_numbers)

    def _add_running_trial(self, params: TrialParams) -> optuna.Trial:
        """Add a trial with fixed parameters to the study."""
        optuna_params = self._plan.space.to_optuna(params)
        template = optuna.trial.create_trial(
            state=optuna.trial.TrialState.RUNNING,
            params=optuna_params.params,
            distributions=optuna_params.distributions,
        )
        return optuna.Trial(self._study, self._storage.create_new_trial(self._study_id, template))

    def _generate_startup_params(self) -> Iterator[TrialParams]:
        """Yield a tuning sweep's defaults, and then start-up trials near them."""
        default_params = self._plan.default_params
        sampler_config = self._plan.sweeper.sampler
        yield from default_params
        sample_count = sampler_config.get("n_startup_trials", 0) - len(default_params)
        if default_params and sample_count > 0:
            seed = get_sampler_seed(self._plan)
            for params in sample_near_defaults(self._plan.space, sample_count, seed):
                if params not in default_params:
                    yield params

    def _must_wait_for_results(self) -> bool:
        """Return whether an adaptive sampler needs more results before it samples again.

        With a free job for every trial, it would otherwise sample all trials before any result.
        So it waits for its start-up trials, and then runs at most half as many as have finished.
        """
        running_count = len(self._running_trials)
        if not (self._is_adaptive and running_count):
            return False
        config = self._plan.sweeper.sampler
        population_size = config.get("population_size", _DEFAULT_STARTUP_TRIALS)
        startup_count = config.get("n_startup_trials", population_size)
        if self._finished_count + running_count < max(startup_count, _MIN_CONCURRENT_TRIALS):
            return False
        if self._finished_count < startup_count:
            return True
        return running_count >= max(self._finished_count // 2, _MIN_CONCURRENT_TRIALS)
