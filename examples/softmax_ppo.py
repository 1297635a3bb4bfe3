"""A custom hybrid of ES and PPO: hybrid-search train algo=softmax_ppo env=CartPole-v1"""

import torch
from pydantic import Field

from hybrid_search import Algorithm, register
from hybrid_search.algorithms.base import Around
from hybrid_search.settings.algo import PerturbSettings, RefineSettings


class SoftmaxPpoSettings(PerturbSettings, RefineSettings):
    temperature: float = Field(gt=0, description="A lower value favors the best candidate.")


@register("softmax_ppo")
class SoftmaxPpo(Algorithm):
    """Trains perturbed copies with PPO, and averages them with softmax weights."""

    Settings = SoftmaxPpoSettings
    search_space = Algorithm.search_space | {"algo.temperature": Around(4)}

    def setup(self):
        self.learner = self.operators.refiner(self.settings, members=self.settings.population)

    def iterate(self, mean):
        candidates = self.operators.perturb(mean, self.settings)
        candidates = self.learner.train(candidates)
        fitness = self.operators.score(candidates, self.settings)

        z_scores = (fitness - fitness.mean()) / (fitness.std() + 1e-8)
        weights = torch.tensor(z_scores / self.settings.temperature).softmax(0).to(candidates)
        self.operators.log(largest_weight=weights.max().item())
        return weights[None] @ candidates
