"""A user-defined hybrid that knows nothing about the step budget."""

import numpy as np

from hybrid_search import Algorithm, register
from hybrid_search.settings.algo import RefinedSampleSettings


@register("averaging_ppo")
class AveragingPpo(Algorithm):
    """Trains perturbed copies with PPO, and averages the better half.

    It changes its policy and both kinds of its own state before it evaluates the copies, so an
    interrupted iteration that is not undone shows in all three.
    """

    Settings = RefinedSampleSettings

    def setup(self):
        self.learner = self.operators.refiner(self.settings, self.settings.population)
        self.tracked_count = np.zeros(1)
        self.operators.track(tracked_count=self.tracked_count)
        self.saved_count = 0

    def iterate(self, mean):
        self.tracked_count += 1
        self.saved_count += 1
        mean *= 0.99
        samples = self.learner.train(self.operators.perturb(mean, self.settings))
        fitness = self.operators.score(samples, self.settings)
        self.operators.log(tracked_count=self.tracked_count, saved_count=self.saved_count)
        return samples[(-fitness).argsort()[: len(samples) // 2]].mean(0, keepdim=True)

    def state_dict(self):
        return {"saved_count": self.saved_count}

    def load_state_dict(self, state):
        self.saved_count = state["saved_count"]
