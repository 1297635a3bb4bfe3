"""The settings of the `eval` section, and what their `auto` values mean for a budget."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from hybrid_search.settings.base import LenientInt, Settings
from hybrid_search.settings.stop import StopSettings

MAX_EPISODES = 1_000_000
"""The maximum number of episodes in one evaluation."""
EVALUATIONS_PER_BUDGET = 20
"""The number of evaluations over which `eval.every_steps=auto` spreads a budget."""
EVALUATION_FRACTION = 0.25
"""The steps that `auto` episode counts allow for all evaluation, relative to the step budget."""

_MAX_AUTO_EPISODES = 5
_MIN_AUTO_FINAL_EPISODES = 10
_MAX_AUTO_FINAL_EPISODES = 100
_MIN_AUTO_EVALUATIONS = 4
INITIAL_EVALUATION_COUNT = 2
"""The untrained policy and the first iteration are evaluated whatever the interval."""
FINAL_POLICY_COUNT = 2
"""The last policy and the best policy both run the final episodes."""


class EvaluationPlan(NamedTuple):
    """The `eval` settings of a run with every `auto` resolved.

    Attributes:
        episodes: The episodes of a periodic evaluation.
        final_episodes: The final episodes of one policy.
        step_interval: The training steps between evaluations. It is infinite if steps schedule
            none, and 0 if every iteration is evaluated.
    """

    episodes: int
    final_episodes: int
    step_interval: float


class EvalSettings(Settings):
    """When and for how long the policy is evaluated."""

    every_steps: Literal["auto"] | Annotated[LenientInt, Field(ge=1)] | None = Field(
        description="Training steps between evaluations. `auto` spreads at least 20 evaluations "
        "over the budget, or fewer if `episodes=auto` cannot afford them. null evaluates after "
        "every iteration."
    )
    max_interval_steps: LenientInt | None = Field(
        default=None,
        ge=1,
        description="The maximum number of steps between evaluations with `every_steps=auto`, "
        "unless `episodes=auto` cannot afford that many.",
    )
    episodes: Literal["auto"] | Annotated[LenientInt, Field(ge=1, le=MAX_EPISODES)] = Field(
        description="Deterministic episodes per evaluation. `auto` is 1 to 5, so that all "
        "evaluation takes at most a quarter as many steps as `stop.max_env_steps`."
    )
    final_episodes: Literal["auto"] | Annotated[LenientInt, Field(ge=1, le=MAX_EPISODES)] = Field(
        description="Episodes that measure `final_return`, on new seeds and in Gymnasium's "
        "implementation of the env. `auto` is 10 to 100, by the same rule as `episodes`."
    )

    def create_plan(self, stop: StopSettings, episode_length: int) -> EvaluationPlan:
        """Resolve the `auto` values. The result depends on neither the seed nor the algorithm.

        Args:
            stop: The run's budget.
            episode_length: The steps to allow for one episode, which is the env's time limit if
                it has one.
        """
        step_budget = stop.max_env_steps or math.inf
        episode_budget = EVALUATION_FRACTION * step_budget / episode_length
        # The final episodes get up to half of the episodes, and periodic evaluation the rest.
        auto_final_episodes = _clip_count(
            episode_budget / 2 / FINAL_POLICY_COUNT,
            _MIN_AUTO_FINAL_EPISODES,
            _MAX_AUTO_FINAL_EPISODES,
        )
        final_episodes = self.final_episodes
        if final_episodes == "auto":
            final_episodes = auto_final_episodes
        step_interval = self._get_step_interval(step_budget)
        if self.episodes != "auto":
            return EvaluationPlan(self.episodes, final_episodes, step_interval)
        # Fewer episodes would let a run reach `stop.target_return` by chance.
        if stop.max_env_steps is None or stop.target_return is not None:
            return EvaluationPlan(_MAX_AUTO_EPISODES, final_episodes, step_interval)

        periodic_episodes = episode_budget - FINAL_POLICY_COUNT * auto_final_episodes
        if self.every_steps == "auto":
            max_evaluations = int(periodic_episodes) - INITIAL_EVALUATION_COUNT
            min_interval = step_budget / max(max_evaluations, _MIN_AUTO_EVALUATIONS)
            step_interval = max(step_interval, min_interval)
        evaluation_count = step_budget / step_interval if step_interval else EVALUATIONS_PER_BUDGET
        evaluation_count = math.ceil(evaluation_count) + INITIAL_EVALUATION_COUNT
        episodes = _clip_count(periodic_episodes / evaluation_count, 1, _MAX_AUTO_EPISODES)
        return EvaluationPlan(episodes, final_episodes, step_interval)

    def _get_step_interval(self, step_budget: float) -> float:
        if self.every_steps == "auto":
            return min(self.max_interval_steps or math.inf, step_budget / EVALUATIONS_PER_BUDGET)
        return self.every_steps or 0


def _clip_count(count: float, minimum: int, maximum: int) -> int:
    return int(max(minimum, min(count, maximum)))
