"""The settings that end a run."""

import math

from pydantic import Field

from hybrid_search.settings.base import LenientInt, Settings

STEP_TOLERANCE_DIVISOR = 50
"""A run exceeds `stop.max_env_steps` by less than the budget divided by this, which is 2%."""


def compute_step_limit(max_env_steps: int) -> int:
    """Return the most training steps that a run with this `stop.max_env_steps` may take."""
    return max_env_steps + (max_env_steps - 1) // STEP_TOLERANCE_DIVISOR


class StopSettings(Settings):
    """The stopping rules. A run ends when it meets any rule that is not None."""

    max_iterations: LenientInt | None = Field(
        default=None, ge=1, description="Stop after this many iterations."
    )
    max_env_steps: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Stop after this many training steps. A run takes less than 2% more.",
    )
    allow_overshoot: bool = Field(
        default=True,
        description="Complete the iteration that reaches `max_env_steps`, however long it is.",
    )
    max_seconds: float | None = Field(
        default=None, gt=0, description="Stop after this much training time."
    )
    target_return: float | None = Field(
        default=None, description="Stop when evaluations reach this return."
    )
    target_streak: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Consecutive evaluations that must reach `target_return`. null means 1.",
    )

    @property
    def step_limit(self) -> float:
        """The most training steps that the run may take. It is infinite if there is no limit."""
        if self.max_env_steps is None or self.allow_overshoot:
            return math.inf
        return compute_step_limit(self.max_env_steps)

    @property
    def may_end_early(self) -> bool:
        """Whether a rule can end the run before `max_env_steps`."""
        return bool(self.max_iterations or self.max_seconds or self.target_return is not None)

    def compute_progress(self, iterations: int, env_steps: int, seconds: float = 0.0) -> float:
        """Compute the used fraction of the budget that is closest to being exhausted.

        Args:
            iterations: Iterations so far.
            env_steps: Training steps so far.
            seconds: Training time so far. Schedules omit it, so that runs are deterministic.

        Returns:
            The fraction, which is 0 without a budget and exceeds 1 past the budget.
        """
        return max(
            iterations / (self.max_iterations or math.inf),
            env_steps / (self.max_env_steps or math.inf),
            seconds / (self.max_seconds or math.inf),
        )
