"""A user-defined algorithm with tracked state, which a stored run names. Never edit this file."""

from hybrid_search import Algorithm, register
from hybrid_search.settings.algo import RecombineSettings


@register("momentum_es")
class MomentumEs(Algorithm):
    Settings = RecombineSettings

    def setup(self):
        self.strategy = self.operators.strategy(self.settings)
        self.velocity = 0 * self.operators.initial_parameters()
        self.operators.track(velocity=self.velocity)

    def iterate(self, mean):
        population = self.strategy.ask(mean)
        fitness = self.operators.score(population, self.settings)
        self.velocity *= 0.9
        self.velocity += self.strategy.tell(mean, population, fitness) - mean
        return mean + self.velocity
