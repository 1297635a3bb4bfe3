"""The settings of adaptive PPO."""

import math

from pydantic import Field

from hybrid_search.settings.algo import NoveltySearchSettings, RecombineSettings, RefineSettings
from hybrid_search.settings.base import LenientInt
from hybrid_search.settings.stop import StopSettings


class AdaptivePpoSettings(NoveltySearchSettings, RecombineSettings, RefineSettings):
    """How adaptive PPO divides its budget among PPO, novelty search and ES."""

    ppo_budget_fraction: float = Field(
        gt=0,
        le=1,
        description="The fraction of the budget for PPO and novelty search. ES gets the remainder.",
    )
    min_ppo_steps: LenientInt | None = Field(
        default=None,
        ge=1,
        description="ES starts only after this many of the `stop.max_env_steps` steps, if that is "
        "later than `ppo_budget_fraction`.",
    )
    check_interval_fraction: float = Field(
        gt=0, le=1, description="The fraction of the budget between progress checks of PPO or ES."
    )
    plateau_threshold: float | None = Field(
        default=None,
        ge=0,
        description="PPO is on a plateau when the spread of its recent returns is at most this "
        "fraction of its total improvement. null disables novelty search.",
    )
    comparison_episodes: LenientInt = Field(
        ge=2, description="The maximum number of shared seeds in a paired comparison of policies."
    )
    roll_back: bool = Field(
        description="Undo an interval between checks if it made the policy significantly worse."
    )

    def get_es_start_progress(self, stop: StopSettings) -> float:
        """Return the fraction of the budget in `stop` at which ES starts. At 1 it never starts."""
        min_ppo_fraction = (self.min_ppo_steps or 0) / (stop.max_env_steps or math.inf)
        return min(max(self.ppo_budget_fraction, min_ppo_fraction), 1)
