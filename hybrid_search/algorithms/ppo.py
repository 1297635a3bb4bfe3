"""Proximal policy optimization (Schulman et al., 2017). The learner is in `learners.ppo`."""

from typing import TYPE_CHECKING

from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import RefineSettings

if TYPE_CHECKING:
    from torch import Tensor


@register("ppo")
class Ppo(Algorithm):
    """PPO, as a population of one."""

    Settings = RefineSettings
    settings: RefineSettings

    def setup(self) -> None:
        """Create the PPO learner."""
        self.learner = self.operators.refiner(self.settings, members=1)

    def iterate(self, params: Tensor) -> Tensor:
        """Collect one rollout and train on it."""
        return self.learner.train(params)
