"""The settings of evolutionary reinforcement learning."""

from typing import Literal

from pydantic import Field

from hybrid_search.settings.algo import NoveltySearchSettings, RecombineSettings
from hybrid_search.settings.base import LenientInt
from hybrid_search.settings.sac import SacSettings


class ErlSettings(NoveltySearchSettings, RecombineSettings, SacSettings):
    """When ERL's population takes steps, and how it searches."""

    searches: list[Literal["es", "novelty"]] = Field(
        min_length=1,
        description="What samples a generation: the evolution strategy, novelty search or both.",
    )
    min_learner_gain: float | None = Field(
        default=None,
        ge=0,
        description="The population takes no steps while SAC's recent gain in return exceeds this "
        "fraction of the range of its returns. With null it takes steps regardless.",
    )
    min_learner_steps: LenientInt = Field(
        ge=0,
        description="SAC counts as improving until the run has this many env steps, unless all of "
        "its returns are equal.",
    )
    trailing_step_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The population's share of the steps while no member has reached half of SAC's "
        "improvement. With null it is always `max_fitness_step_fraction`.",
    )
    comparison_episodes: LenientInt = Field(
        ge=2, description="The maximum number of shared seeds in a paired comparison of policies."
    )
