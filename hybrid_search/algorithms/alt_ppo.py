"""ALT-PPO (section 3.2.3 of the paper in docs/results/paper.md)."""

from typing import TYPE_CHECKING

from pydantic import Field

from hybrid_search.algorithms.base import Algorithm, Around
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import RecombineSettings, RefineSettings
from hybrid_search.settings.base import LenientInt

if TYPE_CHECKING:
    from torch import Tensor


class AltPpoSettings(RecombineSettings, RefineSettings):
    """The settings of an evolution strategy and of PPO, and how often ES runs."""

    es_every: LenientInt = Field(
        ge=1, description="One in this many iterations is an ES iteration."
    )


@register("alt_ppo")
class AltPpo(Algorithm):
    """PPO, with an ES iteration in place of every `es_every`-th PPO iteration."""

    Settings = AltPpoSettings
    settings: AltPpoSettings
    scores_every_iteration = False
    search_space = Algorithm.search_space | {"algo.es_every": Around(4)}

    def setup(self) -> None:
        """Create the PPO learner and the strategy."""
        self.learner = self.operators.refiner(self.settings, members=1)
        self.strategy = self.operators.strategy(self.settings)

    def iterate(self, params: Tensor) -> Tensor:
        """Run an ES iteration if one is due and within its budget, and else a PPO iteration."""
        is_es_due = self.operators.iteration % self.settings.es_every == 0
        if is_es_due and self.operators.may_score(self.settings):
            population = self.strategy.ask(params)
            fitness = self.operators.score(population, self.settings)
            return self.strategy.tell(params, population, fitness)
        return self.learner.train(params)
