"""Keeps a run's training steps within `stop.max_env_steps`.

A run ends with at least `stop.max_env_steps` steps and at most `stop.step_limit`. Every operator
that steps an env consults the run's `StepBudget` first, so the limit holds for any algorithm:

- An iteration that fits within the limit is not changed.
- Otherwise its rollouts are shortened, so that it ends at `stop.max_env_steps`.
- If an operator still cannot finish, it raises `StepBudgetExhaustedError`. The trainer then
  discards the iteration, and the run ends with the previous policy.
"""

import math
from typing import NoReturn

from hybrid_search._utils.state import StateDict
from hybrid_search.errors import ConfigError, HybridSearchError
from hybrid_search.runtime.counters import Counters
from hybrid_search.settings.stop import STEP_TOLERANCE_DIVISOR, StopSettings, compute_step_limit

_MAX_FIRST_ROLLOUT_REDUCTION = 8
"""The largest factor by which the rollouts of a run's first iteration may be shortened."""
_MAX_CLONING_FRACTION = 0.25


class BudgetTooSmallError(ConfigError):
    """`stop.max_env_steps` is less than the smallest iteration of the run's settings.

    Attributes:
        min_env_steps: The smallest budget above the given one that these settings accept.
        iteration_steps: The expected steps of one iteration whose rollouts are not shortened.
    """

    def __init__(self, message: str, min_env_steps: int = 0, iteration_steps: int = 0) -> None:
        super().__init__(message)
        self.min_env_steps = min_env_steps
        self.iteration_steps = iteration_steps


class StepBudgetExhaustedError(HybridSearchError):
    """An operator cannot finish within the step limit. The run has used its whole budget."""

    def __init__(self, message: str = "stop.max_env_steps has been used up.") -> None:
        super().__init__(message)


class StepBudget:
    """Divides the remaining training steps among the rollouts and episodes of an iteration.

    No decision depends on the clock or on `workers`.

    Args:
        stop: The run's budget.
        counters: The run's counters.
        probed_length: The length of the probe's first episode, or None if it did not end.
        time_limit: The env's maximum episode length, or None.

    Attributes:
        max_env_steps: The steps at which the run ends, or infinity.
        limit: The most steps that the run may take, or infinity.
        is_limited: Whether `limit` is finite.
    """

    def __init__(
        self,
        stop: StopSettings,
        counters: Counters,
        probed_length: int | None,
        time_limit: int | None,
    ) -> None:
        self.max_env_steps = stop.max_env_steps or math.inf
        self.limit = stop.step_limit
        self.is_limited = math.isfinite(self.limit)
        self._counters = counters
        # With a time limit, a slow env's probe may time out before its first episode ends. The
        # probed length is then a lower bound, which only decides whether a run is refused.
        self._untrained_episode_length = probed_length or time_limit or 1
        self._assumed_episode_length = time_limit or probed_length or 1
        self._measured_episode_length: float | None = None
        self._env_counts: set[int] = set()
        self._rollout_steps_per_iteration = 0
        self._episodes_per_iteration = 0
        self._may_run_episodes = False
        self._pending_rollout_steps = 0
        self._has_cloning = False

    @property
    def episode_length(self) -> float:
        """The mean length of the latest fitness episodes, or an estimate before there are any."""
        return self._measured_episode_length or self._assumed_episode_length

    def declare_cloning(self) -> None:
        """State that cloning a teacher takes some steps before the first iteration."""
        self._has_cloning = True

    def allocate_cloning_steps(self, max_steps: int) -> int:
        """Return the most steps that cloning may take, from 1 to `max_steps`."""
        return math.ceil(min(max_steps, _MAX_CLONING_FRACTION * self.max_env_steps))

    def declare_rollouts(self, env_count: int, horizon: int, rollout_count: int = 1) -> None:
        """Add rollouts of `horizon` steps in `env_count` envs to what an iteration will collect."""
        self._env_counts.add(env_count)
        self._rollout_steps_per_iteration += rollout_count * env_count * horizon

    def declare_episodes(self, episode_count: int) -> None:
        """State that the algorithm runs fitness episodes, and how many every iteration needs."""
        self._may_run_episodes = True
        self._episodes_per_iteration += episode_count

    def record_episode_length(self, mean_length: float) -> None:
        """Set the length that later fitness episodes are expected to have."""
        self._measured_episode_length = mean_length

    def begin_iteration(self) -> None:
        """Start an iteration, none of whose rollouts has been collected."""
        self._pending_rollout_steps = self._rollout_steps_per_iteration

    def has_steps_for_episodes(self, episode_count: int) -> bool:
        """Return whether that many episodes of the expected length fit within the limit."""
        return self._counters.env_steps + self._estimate_steps(episode_count) <= self.limit

    def allocate_horizon(self, env_count: int, horizon: int, rollout_count: int = 1) -> int:
        """Return the steps that each env may take in the next rollout, from 1 to `horizon`.

        Args:
            env_count: The envs of the rollout.
            horizon: The steps per env in a whole rollout.
            rollout_count: The rollouts that the caller has yet to collect, including this one.

        Raises:
            StepBudgetExhaustedError: If not even one step per env fits.
        """
        if not self.is_limited:
            return horizon
        env_steps = self._counters.env_steps
        rollout_steps = env_count * horizon
        pending_steps = max(self._pending_rollout_steps, rollout_count * rollout_steps)
        self._pending_rollout_steps = pending_steps - rollout_steps
        reserved_steps = self._compute_reserved_steps()
        if env_steps + pending_steps + reserved_steps <= self.limit:
            return horizon
        if env_steps >= self.max_env_steps and env_steps + env_count > self.limit:
            raise StepBudgetExhaustedError
        # All rollouts that the iteration has yet to collect are shortened by the same factor.
        available_steps = self.max_env_steps - env_steps - reserved_steps
        return max(1, min(horizon, math.ceil(horizon * available_steps / pending_steps)))

    def _compute_reserved_steps(self) -> float:
        """Return the steps that rollouts must leave for the iteration's fitness episodes."""
        reserved_steps = self._estimate_steps(self._episodes_per_iteration)
        remaining_steps = self.max_env_steps - self._counters.env_steps
        return reserved_steps if reserved_steps < remaining_steps else 0

    def _estimate_steps(self, episode_count: int) -> float:
        """Return the expected steps of that many fitness episodes."""
        step_count = episode_count * self.episode_length
        is_measured = self._measured_episode_length is not None
        if is_measured or self._min_rollout_steps + step_count <= self.max_env_steps:
            return step_count
        # The time limit is only an upper bound, and the episodes may well fit.
        return self.max_env_steps / 2

    @property
    def _min_rollout_steps(self) -> int:
        return math.ceil(self._rollout_steps_per_iteration / _MAX_FIRST_ROLLOUT_REDUCTION)

    def check_first_iteration(self) -> None:
        """Raise `BudgetTooSmallError` unless the declared rollouts and episodes fit the budget."""
        if not self.is_limited:
            return
        episode_steps = self._episodes_per_iteration * self._untrained_episode_length
        min_env_steps = self._find_min_budget(self._min_rollout_steps + episode_steps)
        if min_env_steps > self.max_env_steps:
            self._raise_too_small(min_env_steps, self._untrained_episode_length)

    def reject_first_iteration(self) -> NoReturn:
        """Raise `BudgetTooSmallError` for a first iteration that was longer than expected."""
        episode_length = self._assumed_episode_length
        iteration_steps = self._count_iteration_steps(episode_length)
        is_explained = iteration_steps > self.limit
        min_steps = iteration_steps if is_explained else 2 * int(self.max_env_steps)
        self._raise_too_small(self._find_min_budget(min_steps), episode_length)

    def _count_iteration_steps(self, episode_length: int) -> int:
        return self._rollout_steps_per_iteration + self._episodes_per_iteration * episode_length

    def _find_min_budget(self, min_steps: int) -> int:
        """Return the smallest budget from `max_env_steps` and `min_steps` up that a run can meet.

        A rollout steps all of its envs together. Their number must therefore be within the
        tolerance, unless the step count is always a multiple of it and one such multiple is.
        """
        if self._has_cloning:
            min_steps = math.ceil(min_steps / (1 - _MAX_CLONING_FRACTION))
        budget = max(int(self.max_env_steps), min_steps)
        env_count = max(self._env_counts, default=1)
        always_valid_budget = STEP_TOLERANCE_DIVISOR * (env_count - 1) + 1
        if self._may_run_episodes or self._has_cloning or len(self._env_counts) > 1:
            return max(budget, always_valid_budget)
        next_multiple = budget + -budget % env_count
        while compute_step_limit(budget) < next_multiple:
            budget += 1
        return budget

    def _raise_too_small(self, min_env_steps: int, episode_length: int) -> NoReturn:
        parts = []
        if self._rollout_steps_per_iteration:
            parts.append(
                f"{self._rollout_steps_per_iteration:,} steps of rollouts, "
                f"{max(self._env_counts):,} envs at a time (algo.horizon, algo.num_envs)"
            )
        if self._episodes_per_iteration:
            parts.append(
                f"{self._episodes_per_iteration:,} episodes of about {episode_length:,} steps "
                "(algo.population, algo.episodes)"
            )
        description = f": an iteration has {' and '.join(parts)}" if parts else ""
        if self._has_cloning:
            description += f", and cloning takes up to {_MAX_CLONING_FRACTION:.0%} of the budget"
        raise BudgetTooSmallError(
            f"stop.max_env_steps={self.max_env_steps} is too small for these settings"
            f"{description}. Use stop.max_env_steps={min_env_steps}, a smaller iteration, or "
            "stop.allow_overshoot=true.",
            min_env_steps,
            self._count_iteration_steps(episode_length),
        ) from None

    def state_dict(self) -> StateDict:
        """Return the measured episode length."""
        return {"episode_length": self._measured_episode_length}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`, which may be absent."""
        self._measured_episode_length = state.get("episode_length")
