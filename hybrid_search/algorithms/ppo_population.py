"""A population whose candidates PPO trains before their fitness is evaluated."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.es.fitness import evaluate_fitness, has_steps_for_fitness
from hybrid_search.learners.base import Learner
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.step_budget import StepBudgetExhaustedError
from hybrid_search.settings.algo import RefinedSampleSettings


class PpoPopulation:
    """One generation of candidates, which ES-PPO and MAX-PPO are built on.

    A generation lasts one iteration, or several while `algo.max_fitness_step_fraction` defers the
    evaluation of its fitness.

    Args:
        context: The run's context.
        settings: The population size, and the number of PPO iterations per call of `advance`.
        learner: A learner with one member per candidate.

    Attributes:
        samples: The candidates, of shape `[population, P]`.
    """

    def __init__(
        self, context: RunContext, settings: RefinedSampleSettings, learner: Learner
    ) -> None:
        self._context = context
        self._settings = settings
        self._learner = learner
        param_count = context.architecture.param_count
        self.samples = create_zeros(settings.population, param_count, device=context.device)
        self._distribution_mean = create_zeros(1, param_count, device=context.device)
        self._initial_sample_mean = create_zeros(1, param_count, device=context.device)
        self._is_fitness_pending = False
        # The learner has declared one rollout per iteration.
        context.step_budget.declare_rollouts(
            settings.population * settings.num_envs, settings.horizon, settings.ppo_iterations - 1
        )

    @property
    def shifted_mean(self) -> Tensor:
        """The `[1, P]` mean that was sampled around, plus the candidates' average PPO update."""
        return self._distribution_mean + (self.samples.mean(0) - self._initial_sample_mean)

    def advance(self, centre: Tensor, draw: Callable[[Tensor], Tensor]) -> np.ndarray | None:
        """Train the candidates, after sampling new ones if the last generation has ended.

        Args:
            centre: The `[1, P]` mean to sample around.
            draw: A function from that mean to `[population, P]` candidates.

        Returns:
            The candidates' fitness, which ends the generation, or None if evaluation is deferred.
        """
        settings = self._settings
        is_new_generation = not self._is_fitness_pending
        if is_new_generation:
            self.samples[:] = draw(centre)
            self._distribution_mean[:] = centre
            self._initial_sample_mean[:] = self.samples.mean(0)
        self.samples[:] = self._learner.train(
            self.samples,
            settings.ppo_iterations,
            fresh_optimizer=is_new_generation and not settings.keep_optimizer_state,
        )
        fitness = self._evaluate_or_defer_fitness()
        self._is_fitness_pending = fitness is None
        return fitness

    def _evaluate_or_defer_fitness(self) -> np.ndarray | None:
        """Return the candidates' fitness, or None if its episodes do not fit a budget yet."""
        context = self._context
        settings = self._settings
        evaluate = partial(
            evaluate_fitness, context, self.samples, settings, update_observation_stats=True
        )
        # Without PPO iterations, waiting would add no steps and the budget would never recover.
        if not (settings.max_fitness_step_fraction and settings.ppo_iterations):
            return evaluate()
        if has_steps_for_fitness(context, settings):
            with suppress(StepBudgetExhaustedError):
                return evaluate()
        return None

    def state_dict(self) -> StateDict:
        """Return the current generation, or `{}` if every generation ends within its iteration."""
        if not self._settings.max_fitness_step_fraction:
            return {}
        return {
            "samples": self.samples,
            "distribution_mean": self._distribution_mean,
            "initial_sample_mean": self._initial_sample_mean,
            "is_fitness_pending": self._is_fitness_pending,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        if not self._settings.max_fitness_step_fraction:
            return
        load_array(state, "samples", self.samples)
        load_array(state, "distribution_mean", self._distribution_mean)
        load_array(state, "initial_sample_mean", self._initial_sample_mean)
        self._is_fitness_pending = state["is_fitness_pending"]
