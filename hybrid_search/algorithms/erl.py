"""Evolutionary reinforcement learning (Khadka and Tumer, 2018), with SAC and novelty search.

SAC takes every step while its returns rise. When they do not, a population takes most steps, and
its episodes enter SAC's replay buffer. A generation proposes one candidate, which becomes the elite
if it wins a paired comparison on new seeds. The run's policy is the incumbent: the elite or SAC's
actor, whichever won the last comparison.

docs/algorithms/erl.md describes the algorithm, and docs/results/exploration.md its results.
"""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.algorithms.base import Algorithm, Around
from hybrid_search.algorithms.registry import register
from hybrid_search.algorithms.return_history import ReturnHistory
from hybrid_search.algorithms.sac import Sac
from hybrid_search.settings.erl import ErlSettings

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from hybrid_search.rollouts.types import Segment

_MIN_COMPARISON_EPISODE_COUNT = 4
"""A comparison runs two policies on at least two seeds."""


@dataclass
class ErlState:
    """The scalars that determine ERL's next iteration.

    Attributes:
        learner_turn_end: The env steps up to which SAC runs without interruption.
        is_es_next: Whether the last generation found a new elite, which ES then refines.
        has_elite: Whether any candidate has won a comparison.
        is_elite_incumbent: Whether the run's policy is the elite, as opposed to SAC's actor.
        challenge_return: The training return above which SAC's actor challenges the elite.
        best_fitness: The highest fitness of any member so far, or None before the first generation.
        is_budget_ending: Whether the last comparison of the run has been due.
    """

    learner_turn_end: float = 0.0
    is_es_next: bool = False
    has_elite: bool = False
    is_elite_incumbent: bool = False
    challenge_return: float = 0.0
    best_fitness: float | None = None
    is_budget_ending: bool = False


@register("erl")
class Erl(Algorithm):
    """Trains SAC, and explores with a population whenever SAC stops improving.

    Attributes:
        actor: SAC's `[1, P]` parameters.
        elite: The `[1, P]` parameters of the last candidate that won a comparison.
        return_history: The mean return of each of SAC's rollouts in which an episode ended.
    """

    Settings = ErlSettings
    settings: ErlSettings
    scores_every_iteration = False
    search_space: ClassVar[dict[str, Any]] = Sac.search_space | {
        "algo.novelty_sigma2": Around(10),
        "algo.sigma2": Around(10),
        "es_optimizer.lr": Around(5),
        "algo.max_fitness_step_fraction": "interval(0.5, 0.95)",
    }

    def setup(self) -> None:
        """Create the learner and both searches."""
        operators = self.operators
        self.learner = operators.create_sac_learner(self.settings)
        # With a forked generator, the run equals `algo=sac` bit for bit until a generation runs.
        with operators.fork_rng():
            self.novelty_search = operators.create_novelty_search(self.settings)
            self.strategy = operators.strategy(self.settings)
            self.actor = operators.initial_parameters()
        self.elite = self.actor.clone()
        self.return_history = ReturnHistory()
        self.state = ErlState()
        self._iteration_episodes: list[Segment] = []

    @property
    def incumbent(self) -> Tensor:
        """The `[1, P]` parameters of the run's policy."""
        return self.elite if self.state.is_elite_incumbent else self.actor

    def iterate(self, params: Tensor) -> Tensor:
        """Run the last comparison, a generation or a rollout of SAC, whichever is due."""
        state = self.state
        operators = self.operators
        if operators.iteration == 1:
            self.actor = params.clone()
        # The last comparison precedes the rollout, whose observations would change the statistics
        # with which the elite was scored.
        was_budget_ending = state.is_budget_ending
        state.is_budget_ending = self.is_budget_ending()
        if state.has_elite and state.is_budget_ending and not was_budget_ending:
            self.compare_actor_with_elite()
        elif self.is_generation_due():
            self.run_generation()
        else:
            self.train_actor()

        # Short episodes fit in the steps that the limit tolerates above the budget.
        is_spent = operators.env_steps >= (operators.stop.max_env_steps or math.inf)
        is_last_comparison_due = is_spent and not state.is_budget_ending
        if state.has_elite and (is_last_comparison_due or self.is_challenge_due()):
            self.compare_actor_with_elite()

        self.account_for_episodes()
        operators.log(is_elite_incumbent=state.is_elite_incumbent)
        return self.incumbent.clone()

    def train_actor(self) -> None:
        """Collect one rollout of SAC, and run the updates for all new steps in the buffer."""
        self.actor = self.learner.train(self.actor, observe=not self.state.is_elite_incumbent)
        if self.learner.train_return is not None:
            self.return_history.add_return(self.learner.train_return)

    def is_generation_due(self) -> bool:
        """Return whether SAC has had its turn, is not improving, and a generation fits."""
        settings = self.settings
        # Novelty search also runs one episode of the incumbent.
        episode_count = settings.population * settings.episodes + 1
        # The candidate's comparison must leave room for the last one.
        episode_count += 2 * settings.comparison_episodes + _MIN_COMPARISON_EPISODE_COUNT
        return (
            self.operators.env_steps > self.state.learner_turn_end
            and not self.is_learner_improving()
            and self.operators.can_finish_episodes(episode_count)
        )

    def is_learner_improving(self) -> bool:
        """Return whether SAC's training returns are rising, or it is too early to tell."""
        settings = self.settings
        history = self.return_history
        if settings.min_learner_gain is None:
            return False
        if not history.has_two_windows:
            return True
        # If all returns are equal, SAC has nothing to learn from, however long it trains.
        if history.return_range and self.operators.env_steps < settings.min_learner_steps:
            return True
        return history.estimate_min_gain() > settings.min_learner_gain * history.return_range

    def run_generation(self) -> None:
        """Evaluate a population, and make its candidate the elite if it beats the incumbent."""
        state = self.state
        candidate, fitness = self.propose_candidate()
        if state.best_fitness is None or fitness.max() > state.best_fitness:
            state.best_fitness = float(fitness.max())
        state.is_es_next = False
        if candidate is None or candidate.equal(self.incumbent):
            return
        candidate_return, incumbent_return = self._compare_policies(candidate, self.incumbent)
        if candidate_return > incumbent_return:
            self.elite = candidate
            state.has_elite = state.is_elite_incumbent = state.is_es_next = True
            state.challenge_return = candidate_return

    def propose_candidate(self) -> tuple[Tensor | None, np.ndarray]:
        """Return the ES update or a novel policy that beat the incumbent, and the fitness."""
        incumbent = self.incumbent
        searches = self.settings.searches
        if "novelty" in searches and not (self.state.is_es_next and "es" in searches):
            candidate = self.novelty_search.run_generation(
                incumbent, archive_incumbent=True, on_episode=self._add_episode
            )
            return candidate, self.novelty_search.fitness
        population = self.strategy.ask(incumbent)
        fitness = self.operators.score(
            population, self.settings, observe=False, on_episode=self._add_episode
        )
        return self.strategy.tell(incumbent, population, fitness), fitness

    def is_budget_ending(self) -> bool:
        """Return whether the last comparison must run now, to fit within the budget."""
        episode_count = 2 * self.settings.comparison_episodes + 1
        return not self.operators.can_finish_episodes(episode_count)

    def is_challenge_due(self) -> bool:
        """Return whether SAC's training returns suggest that its actor has overtaken the elite."""
        state = self.state
        return state.is_elite_incumbent and self.return_history.recent_mean > state.challenge_return

    def compare_actor_with_elite(self) -> None:
        """Make the better one the incumbent. The actor wins a tie, since it keeps learning."""
        if not self.operators.can_finish_episodes(_MIN_COMPARISON_EPISODE_COUNT):
            return
        actor_return, elite_return = self._compare_policies(self.actor, self.elite)
        self.state.is_elite_incumbent = elite_return > actor_return
        # An actor that loses must improve on its own training returns before it challenges again.
        self.state.challenge_return = max(elite_return, self.return_history.recent_mean)

    def _compare_policies(self, first: Tensor, second: Tensor) -> tuple[float, float]:
        returns = self.operators.compare_policies(
            first, second, self.settings.comparison_episodes, on_episode=self._add_episode
        )
        self.operators.log(incumbent_return=max(returns))
        return returns

    def _add_episode(self, episode: Segment) -> None:
        self.learner.add_episode(episode)
        self._iteration_episodes.append(episode)

    def account_for_episodes(self) -> None:
        """Extend SAC's turn for this iteration's whole episodes, and observe them."""
        state = self.state
        while self._iteration_episodes:
            episode = self._iteration_episodes.pop()
            fraction = self.get_population_step_fraction()
            turn_start = max(state.learner_turn_end, self.operators.env_steps)
            state.learner_turn_end = turn_start + len(episode.rewards) * (1 - fraction) / fraction
            # New observation statistics would change how the elite acts.
            if not state.is_elite_incumbent:
                self.operators.observe_episode(episode)

    def get_population_step_fraction(self) -> float:
        """Return the population's share of the steps, which is small if SAC is far ahead of it."""
        settings = self.settings
        fraction = settings.max_fitness_step_fraction or 1
        best_fitness = self.state.best_fitness
        if best_fitness is not None and self.return_history.is_far_ahead_of(best_fitness):
            return min(settings.trailing_step_fraction or 1, fraction)
        return fraction

    def state_dict(self) -> StateDict:
        """Return both policies, SAC's training returns and the scalar state."""
        return {
            "actor": self.actor,
            "elite": self.elite,
            "train_returns": self.return_history.returns,
            "state": asdict(self.state),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        load_array(state, "actor", self.actor)
        load_array(state, "elite", self.elite)
        self.return_history.returns = state["train_returns"]
        self.state = ErlState(**state["state"])
