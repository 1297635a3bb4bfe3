"""ES-PPO (section 3.2.1 of the paper in docs/results/paper.md)."""

from typing import TYPE_CHECKING

from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import RecombineSettings, RefinedSampleSettings

if TYPE_CHECKING:
    from torch import Tensor


class EsPpoSettings(RecombineSettings, RefinedSampleSettings):
    """The settings of an evolution strategy and of a PPO-trained population."""


@register("es_ppo")
class EsPpo(Algorithm):
    """ES whose candidates are trained by PPO before their fitness is evaluated."""

    Settings = EsPpoSettings
    settings: EsPpoSettings
    search_space = Algorithm.search_space | {"algo.ppo_iterations": [1, 2, 3, 6]}

    def setup(self) -> None:
        """Create the PPO-trained population and the strategy."""
        self.population = self.operators.generation(self.settings)
        self.strategy = self.operators.strategy(self.settings)

    def iterate(self, mean: Tensor) -> Tensor:
        """Train the candidates with PPO, and apply the ES update once they have been evaluated."""
        fitness = self.population.advance(mean, self.strategy.ask)
        if self.settings.apply_mean_update:
            mean = self.population.shifted_mean
        if fitness is None:
            return mean
        return self.strategy.tell(mean, self.population.samples, fitness)
