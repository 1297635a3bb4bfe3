"""Predicts all env steps of one run from its settings, before any run has reported its cost."""

import math
from dataclasses import dataclass

from hybrid_search.settings.evaluation import FINAL_POLICY_COUNT, INITIAL_EVALUATION_COUNT
from hybrid_search.settings.run import RunSettings
from hybrid_search.settings.stop import compute_step_limit

_MAX_EPISODE_GROWTH = 25
"""How many times longer episodes are expected to become with training, within the time limit."""
_JOBS_PER_RUN = 2
"""A run that pauses at a rung probes its env again when it is promoted."""
_WORKER_CHECK_STEPS = 256
"""What a job takes besides the probe, to check its training and evaluation envs."""


@dataclass(frozen=True, kw_only=True)
class RunCostModel:
    """The cost of the runs of one sweep, as a function of their `stop.max_env_steps`.

    Attributes:
        settings: The settings of the reference trial.
        iteration_steps: The training steps of one of its iterations.
        probe_step_count: The env steps of one probe.
        time_limit: The env's maximum episode length, if it has one.
        first_episode_length: The length of an untrained policy's episode.
    """

    settings: RunSettings
    iteration_steps: int
    probe_step_count: int
    time_limit: int | None
    first_episode_length: int

    def estimate_steps(self, train_steps: int) -> int:
        """Return a run's steps if its episodes grow as much as is usual."""
        grown_length = _MAX_EPISODE_GROWTH * self.first_episode_length
        return self._count_steps(train_steps, min(grown_length, self._max_episode_length))

    def compute_max_steps(self, train_steps: int) -> int:
        """Return a run's steps if every evaluation episode reaches the time limit."""
        return self._count_steps(train_steps, self._max_episode_length)

    @property
    def _max_episode_length(self) -> int:
        return self.time_limit or self.first_episode_length

    def _count_steps(self, train_steps: int, episode_length: int) -> int:
        stop = self.settings.stop.model_copy(update={"max_env_steps": train_steps})
        plan = self.settings.eval.create_plan(stop, self._max_episode_length)
        step_interval = max(plan.step_interval, self.iteration_steps)
        evaluation_count = math.ceil(train_steps / step_interval) + INITIAL_EVALUATION_COUNT
        episode_count = evaluation_count * plan.episodes + FINAL_POLICY_COUNT * plan.final_episodes
        overhead_steps = _JOBS_PER_RUN * (self.probe_step_count + _WORKER_CHECK_STEPS)
        return compute_step_limit(train_steps) + episode_count * episode_length + overhead_steps
