"""A hybrid in the style of CEM-RL: hybrid-search train algo=cem_rl env=pendulum"""

from pydantic import Field

from hybrid_search import Algorithm, register
from hybrid_search.settings.algo import PerturbSettings
from hybrid_search.settings.sac import SacSettings


class CemRlSettings(PerturbSettings, SacSettings):
    elites: int = Field(ge=1, description="The number of best candidates that are averaged.")


@register("cem_rl")
class CemRl(Algorithm):
    """Averages the best candidates, one of which SAC has trained on all episodes so far."""

    Settings = CemRlSettings

    def setup(self):
        self.learner = self.operators.create_sac_learner(self.settings)

    def iterate(self, mean):
        population = self.operators.perturb(mean, self.settings)
        population[:1] = self.learner.train(mean)
        add_episode = self.learner.add_episode
        fitness = self.operators.score(population, self.settings, on_episode=add_episode)
        elite_indices = (-fitness).argsort()[: self.settings.elites]
        return population[elite_indices].mean(0, keepdim=True)
