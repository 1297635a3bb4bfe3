"""Evolution strategies (Salimans et al., 2017). The update rules are in `hybrid_search.es`."""

from typing import TYPE_CHECKING

from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import RecombineSettings

if TYPE_CHECKING:
    from torch import Tensor


@register("es")
class Es(Algorithm):
    """ES with the strategy that `algo.strategy` names."""

    Settings = RecombineSettings
    settings: RecombineSettings
    search_space = Algorithm.search_space | {"network.hidden": [[], [16], [64, 64]]}

    def setup(self) -> None:
        """Create the strategy."""
        self.strategy = self.operators.strategy(self.settings)

    def iterate(self, mean: Tensor) -> Tensor:
        """Sample a population, evaluate its fitness and update the mean."""
        population = self.strategy.ask(mean)
        fitness = self.operators.score(population, self.settings)
        return self.strategy.tell(mean, population, fitness)
