"""A user-defined algorithm with its own search space."""

from hybrid_search import Algorithm, register
from hybrid_search.settings.algo import RecombineSettings


class WeightDecayEsSettings(RecombineSettings):
    retention: float = 0.0


@register("weight_decay_es")
class WeightDecayEs(Algorithm):
    """ES that multiplies its weights by `retention` after each update. The default zeroes them."""

    Settings = WeightDecayEsSettings
    search_space = {"algo.retention": "interval(0.5, 1)", "algo.population": [2, 4]}  # noqa: RUF012

    def setup(self):
        self.strategy = self.operators.strategy(self.settings)

    def iterate(self, mean):
        population = self.strategy.ask(mean)
        fitness = self.operators.score(population, self.settings)
        return self.settings.retention * self.strategy.tell(mean, population, fitness)
