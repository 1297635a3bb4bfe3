"""Adaptive PPO: PPO with novelty search, followed by ES fine-tuning.

Each phase trains a candidate policy. A check is an acceptance test: it compares the candidate with
the incumbent, which is the policy that the previous check accepted. There is a check at a fixed
interval and at every transition:

    PPO -> NOVELTY -> PPO   when PPO's returns plateau or it is rolled back, for one check interval
    any -> ES               at the end of PPO's part of the budget, for the rest of the run

docs/algorithms/adaptive_ppo.md describes the algorithm and its results.
"""

import math
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.registry import register
from hybrid_search.runtime.step_budget import StepBudgetExhaustedError
from hybrid_search.settings.adaptive import AdaptivePpoSettings

if TYPE_CHECKING:
    from torch import Tensor

_MIN_RETURNS_FOR_PLATEAU_TEST = 10


class Phase(IntEnum):
    """What trains the candidate. The metric `stage` logs the value."""

    PPO = 0
    """PPO, with which every run starts."""
    NOVELTY = 1
    """Novelty search, for one check interval after PPO has plateaued or become worse."""
    ES = 2
    """ES fine-tuning, from `algo.ppo_budget_fraction` to the end of the run."""


@dataclass
class PpoReturnStats:
    """PPO's training returns, for detecting a plateau.

    An improvement is an iteration's mean training return minus `first_return`.

    Attributes:
        first_return: The mean training return of the first iteration in which an episode ended.
        improvement_count: The number of improvements since the last plateau test.
        improvement_sum: The sum of those improvements.
        improvement_square_sum: The sum of their squares.
    """

    first_return: float | None = None
    improvement_count: int = 0
    improvement_sum: float = 0.0
    improvement_square_sum: float = 0.0

    def record_return(self, train_return: float) -> None:
        """Add one iteration's mean training return."""
        if self.first_return is None:
            self.first_return = train_return
        improvement = train_return - self.first_return
        self.improvement_count += 1
        self.improvement_sum += improvement
        self.improvement_square_sum += improvement * improvement

    def detect_plateau(self, threshold: float) -> bool:
        """Return whether the improvements' standard deviation is at most `threshold` × their mean.

        The test consumes the improvements. With too few of them it returns False and keeps them.
        """
        if self.improvement_count < _MIN_RETURNS_FOR_PLATEAU_TEST:
            return False
        mean_improvement = self.improvement_sum / self.improvement_count
        variance = max(
            self.improvement_square_sum / self.improvement_count - mean_improvement**2, 0
        )
        self.improvement_count = 0
        self.improvement_sum = 0.0
        self.improvement_square_sum = 0.0
        return math.sqrt(variance) <= threshold * abs(mean_improvement)


@dataclass
class PhaseState:
    """The scalars that determine adaptive PPO's next phase.

    Attributes:
        phase: The current phase.
        last_check_progress: The run's progress at the last check.
        is_incumbent_protected: Whether a worse candidate is rolled back. It becomes true once a
            phase other than PPO has taken effect.
    """

    phase: Phase = Phase.PPO
    last_check_progress: float = 0.0
    is_incumbent_protected: bool = False


@register("adaptive_ppo")
class AdaptivePpo(Algorithm):
    """Switches between PPO, novelty search and ES, and keeps the best policy.

    Attributes:
        candidate: The `[1, P]` parameters that the current phase trains.
        incumbent: The `[1, P]` parameters that the last check accepted.
        es_start_progress: The fraction of the budget at which the ES phase starts.
    """

    Settings = AdaptivePpoSettings
    settings: AdaptivePpoSettings
    needs_budget = True
    scores_every_iteration = False

    def setup(self) -> None:
        """Create the operators of all three phases."""
        operators = self.operators
        self.learner = operators.refiner(self.settings, members=1)
        # With a forked generator, the run equals `algo=ppo` bit for bit until the phase changes.
        with operators.fork_rng():
            self.novelty_search = operators.create_novelty_search(self.settings)
            self.strategy = operators.strategy(self.settings)
            self.candidate = operators.initial_parameters()
        self.incumbent = self.candidate.clone()
        self.es_start_progress = self.settings.get_es_start_progress(operators.stop)
        self.state = PhaseState()
        self.return_stats = PpoReturnStats()

    def iterate(self, params: Tensor) -> Tensor:
        """Choose the phase, train the candidate for one iteration, and return the best policy."""
        if self.operators.iteration == 1:
            self.candidate = params
        try:
            return self.run_phase_iteration()
        except StepBudgetExhaustedError:
            # No steps are left to check the candidate, so the last accepted policy is the result.
            # Novelty search is the exception: its candidate has won a comparison of its own.
            can_roll_back = self.settings.roll_back and self.state.is_incumbent_protected
            if not can_roll_back or self.state.phase == Phase.NOVELTY:
                raise
        self.candidate = self.incumbent
        self.operators.log(stage=self.state.phase, rolled_back=True)
        return self.incumbent.clone()

    def run_phase_iteration(self) -> Tensor:
        """Do the work of `iterate`, with a final check if this iteration ends the run."""
        is_rolled_back = self.update_phase()
        phase = self.state.phase
        match phase:
            case Phase.PPO:
                self.candidate = self.run_ppo_iteration()
            case Phase.NOVELTY:
                self.candidate = self.run_novelty_generation()
            case Phase.ES:
                self.candidate = self.run_es_generation()
        if self.operators.budget_is_spent:
            is_rolled_back |= self.accept_or_roll_back_candidate()
        self.operators.log(stage=phase, rolled_back=is_rolled_back)

        # One PPO update can destroy what another phase found, so it must first pass a check.
        if phase == Phase.PPO and self.state.is_incumbent_protected:
            return self.incumbent.clone()
        return self.candidate.clone()

    def update_phase(self) -> bool:
        """Make this iteration's phase transition, with a check if one is due or the phase ends.

        Returns:
            Whether a check rolled the candidate back.
        """
        state = self.state
        progress = self.operators.progress
        next_phase = Phase.ES if progress >= self.es_start_progress else state.phase
        # The progress decreases when a run is resumed with a larger budget.
        progress_since_check = abs(progress - state.last_check_progress)
        is_check_due = progress_since_check >= self.settings.check_interval_fraction
        if next_phase == state.phase and not is_check_due:
            return False

        is_rolled_back = self.accept_or_roll_back_candidate()
        state.last_check_progress = progress
        plateau_threshold = self.settings.plateau_threshold  # None disables novelty search.
        if next_phase == Phase.NOVELTY:
            next_phase = Phase.PPO  # Novelty search lasts one check interval.
        elif next_phase == state.phase == Phase.PPO and plateau_threshold is not None:
            has_plateaued = self.return_stats.detect_plateau(plateau_threshold)
            if has_plateaued or is_rolled_back:
                next_phase = Phase.NOVELTY
        state.phase = next_phase
        if next_phase in (Phase.NOVELTY, Phase.ES):
            state.is_incumbent_protected = True
        return is_rolled_back

    def accept_or_roll_back_candidate(self) -> bool:
        """Accept the candidate as the incumbent, unless it is significantly worse.

        Returns:
            Whether the candidate was reset to the incumbent.
        """
        can_roll_back = self.settings.roll_back and self.state.is_incumbent_protected
        if can_roll_back and self._is_significantly_better(self.incumbent, self.candidate):
            self.candidate = self.incumbent
            return True
        self.incumbent = self.candidate
        return False

    def _is_significantly_better(self, params: Tensor, baseline_params: Tensor) -> bool:
        max_episodes = self.settings.comparison_episodes
        return self.operators.is_significantly_better(params, baseline_params, max_episodes)

    def run_ppo_iteration(self) -> Tensor:
        """Return the candidate after one PPO iteration."""
        trained_params = self.learner.train(
            self.candidate,
            progress=self.operators.progress / self.es_start_progress,
            # New observation statistics would change how the incumbent acts.
            observe=not self.state.is_incumbent_protected,
        )
        if self.learner.train_return is not None:
            self.return_stats.record_return(self.learner.train_return)
        return trained_params

    def run_novelty_generation(self) -> Tensor:
        """Return novelty search's best policy if it is significantly better, or the candidate."""
        best_params = self.novelty_search.run_generation(self.candidate)
        if best_params is not None and self._is_significantly_better(best_params, self.candidate):
            return best_params
        return self.candidate

    def run_es_generation(self) -> Tensor:
        """Return the candidate after one ES update, with the noise scaled layer by layer."""
        zero_mean = self.candidate.new_zeros(self.candidate.shape)
        scales = self.operators.layer_scales(self.candidate)
        noise = self.strategy.ask(zero_mean)
        population = self.candidate + scales * noise
        fitness = self.operators.score(population, self.settings, observe=False)
        update = self.strategy.tell(zero_mean, noise, fitness, progress=self._compute_es_progress())
        return self.candidate + scales * update

    def _compute_es_progress(self) -> float:
        """Return the used fraction of ES's part of the budget."""
        progress = self.operators.progress
        if self.es_start_progress == 1:
            # The run entered the ES phase, and was then resumed with a budget that has no ES part.
            return progress
        return max(progress - self.es_start_progress, 0) / (1 - self.es_start_progress)

    def state_dict(self) -> StateDict:
        """Return both policies, the phase state and the statistics of PPO's returns."""
        return {
            "candidate": self.candidate,
            "incumbent": self.incumbent,
            "phase_state": asdict(self.state),
            "return_stats": asdict(self.return_stats),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        self.incumbent = self.incumbent.clone()  # It may be the same tensor as the candidate.
        load_array(state, "candidate", self.candidate)
        load_array(state, "incumbent", self.incumbent)
        self.state = PhaseState(**state["phase_state"])
        self.state.phase = Phase(self.state.phase)
        self.return_stats = PpoReturnStats(**state["return_stats"])
