"""MAX-PPO (section 3.2.2 of the paper in docs/results/paper.md)."""

from functools import partial
from typing import TYPE_CHECKING

from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import RefinedSampleSettings

if TYPE_CHECKING:
    from torch import Tensor


@register("max_ppo")
class MaxPpo(Algorithm):
    """Trains perturbed copies of the policy with PPO, and continues from the best one."""

    Settings = RefinedSampleSettings
    settings: RefinedSampleSettings
    search_space = Algorithm.search_space | {"algo.ppo_iterations": [1, 2, 3, 6]}

    def setup(self) -> None:
        """Create the PPO-trained population."""
        self.population = self.operators.generation(self.settings)

    def iterate(self, mean: Tensor) -> Tensor:
        """Train the candidates with PPO, and select the best once they have been evaluated."""
        sample_population = partial(self.operators.perturb, settings=self.settings)
        fitness = self.population.advance(mean, sample_population)
        if fitness is None:
            return self.population.shifted_mean
        return self.operators.select(self.population.samples, fitness)
