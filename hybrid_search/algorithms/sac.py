"""Soft actor-critic (Haarnoja et al., 2018). The learner is in `learners.sac`."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from hybrid_search.algorithms.base import Algorithm, Around
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.sac import SacSettings

if TYPE_CHECKING:
    from torch import Tensor

_ITERATION_STEPS = 64
"""Shorter rollouts are grouped into one iteration, because each iteration logs a row of metrics."""


@register("sac")
class Sac(Algorithm):
    """SAC with a replay buffer."""

    Settings = SacSettings
    settings: SacSettings
    # The range of `algo.updates_per_step` is left out, because it sets the cost of a run.
    search_space: ClassVar[dict[str, Any]] = {
        "optimizer.lr": Around(5),
        "algo.gamma": Algorithm.search_space["algo.gamma"],
        "algo.n_step": [1, 3, 5],
        "algo.tau": Around(4),
        "algo.target_entropy_per_action": "interval(-1.5, 0.25)",
    }

    def setup(self) -> None:
        """Create the SAC learner."""
        self.learner = self.operators.create_sac_learner(self.settings)

    def iterate(self, params: Tensor) -> Tensor:
        """Collect a rollout, or several short ones, and run the updates that are due."""
        operators = self.operators
        rollout_steps = self.settings.num_envs * self.settings.horizon
        remaining_steps = (operators.stop.max_env_steps or math.inf) - operators.env_steps
        rollout_count = int(min(_ITERATION_STEPS, remaining_steps) // rollout_steps)
        return self.learner.train(params, max(rollout_count, 1))
