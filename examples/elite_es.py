"""A custom algorithm: hybrid-search train algo=elite_es env=cartpole"""

from pydantic import Field

from hybrid_search import Algorithm, register
from hybrid_search.settings.algo import PerturbSettings


class EliteSettings(PerturbSettings):
    elites: int = Field(ge=1, description="The number of best candidates that are averaged.")


@register("elite_es")
class EliteEs(Algorithm):
    """Moves the mean to the average of the best candidates."""

    Settings = EliteSettings
    search_space = Algorithm.search_space | {"algo.elites": [2, 4, 8]}

    def iterate(self, mean):
        population = self.operators.perturb(mean, self.settings)
        fitness = self.operators.score(population, self.settings)
        elite_indices = (-fitness).argsort()[: self.settings.elites]
        self.operators.log(elite_return=fitness[elite_indices].mean())
        return population[elite_indices].mean(0, keepdim=True)
