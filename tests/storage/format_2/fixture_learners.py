"""User-defined algorithms with several learners, which stored runs name. Never edit this file."""

from hybrid_search import Algorithm, register
from hybrid_search.algorithms.pbt import Pbt
from hybrid_search.settings.algo import RefineSettings


@register("two_learners")
class TwoLearners(Algorithm):
    Settings = RefineSettings

    def setup(self):
        plain_values = {"normalize_rewards": False, "max_clip_fraction": None}
        self.first = self.operators.refiner(self.settings.model_copy(update=plain_values), 1)
        self.second = self.operators.refiner(self.settings, 1)

    def iterate(self, params):
        return self.second(self.first(params))


@register("custom_pbt")
class CustomPbt(Pbt):
    pass
