"""A sweep's budget in env steps and seconds, and estimates of what its runs will cost."""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence

from hybrid_search.sweep.results.run_status import RunStatus
from hybrid_search.sweep.results.trial import RunRequest, Trial
from hybrid_search.sweep.settings import MIN_HOLDOUT_SEEDS

SAFETY_FACTOR = 1.1
"""The factor by which a reservation exceeds the estimated cost."""

_MAX_HOLDOUT_FRACTION = 1 / 3
"""The fraction of the budget that a holdout may reserve, unless its seed count is fixed."""
_MAX_UNMEASURED_FRACTION = 0.25
"""The fraction of the steps that may be in flight before any run has reported its cost."""
_MAX_MARGIN_FRACTION = 0.2
"""The fraction of the steps that may be kept for runs that cost more than their estimate."""
_OVERHEAD_WINDOW = 9
_MIN_RUN_SECONDS = 1e-9


class Budget:
    """Tracks what a sweep has spent, and decides whether another run fits.

    Args:
        max_steps: The limit on the env steps of all runs, evaluations and probes included.
        deadline: The `time.time` at which runs must pause.
        job_count: The number of runs that can train at the same time.
        train_steps_per_run: The training steps of one run. It is the cost estimate until a run
            has reported its cost.
        step_bound_per_run: The steps of one run whose episodes all reach the time limit, or 0 if
            that is unknown.

    Attributes:
        is_limited: Whether there is a limit on steps or on time.
        spent_steps: The env steps that the sweep has used.
    """

    def __init__(
        self,
        max_steps: float = math.inf,
        deadline: float = math.inf,
        job_count: int = 1,
        train_steps_per_run: int = 1,
        step_bound_per_run: int = 0,
    ) -> None:
        self.max_steps = max_steps
        self.deadline = deadline
        self.is_limited = min(max_steps, deadline) < math.inf
        self.spent_steps = 0
        self._job_count = job_count
        self._train_steps_per_run = train_steps_per_run
        self._step_bound_per_run = step_bound_per_run
        self._spent_seconds = 0.0
        self._recorded_run_count = 0
        self._has_finished_run = False
        self._projected_steps_sum = 0.0
        self._projected_seconds_sum = 0.0
        self._max_run_steps = 0.0
        self._start_times: dict[RunRequest, float] = {}
        # The seconds that recent jobs spent outside training. A job that finishes its run also
        # runs the final episodes, so it is recorded apart from a job that pauses.
        self._finish_overheads = deque[float](maxlen=_OVERHEAD_WINDOW)
        self._pause_overheads = deque[float](maxlen=_OVERHEAD_WINDOW)
        self._holdout_candidates: Sequence[Trial | None] = []
        self._holdout_seed_count = 0
        self._is_holdout_fixed = True

    def reserve_holdout(
        self, candidates: Sequence[Trial | None], seed_count: int, *, is_fixed: bool
    ) -> None:
        """Reserve part of the budget for the holdout, replacing any earlier reservation.

        Args:
            candidates: The trials that will be rerun. None stands for one that is not known yet.
            seed_count: The holdout seeds of each candidate.
            is_fixed: If False, a small budget reserves fewer than `seed_count` seeds.
        """
        self._holdout_candidates = candidates
        self._holdout_seed_count = seed_count
        self._is_holdout_fixed = is_fixed

    def update_run(self, previous: RunStatus | None, current: RunStatus | None) -> None:
        """Replace a run's `previous` cost with its `current` cost. None means no cost."""
        if previous is not None:
            self._recorded_run_count -= 1
            self.spent_steps -= previous.total_steps
            self._spent_seconds -= previous.seconds
            self._projected_steps_sum -= previous.projected_steps
            self._projected_seconds_sum -= previous.projected_seconds
        if current is not None:
            self._recorded_run_count += 1
            self.spent_steps += current.total_steps
            self._spent_seconds += current.seconds
            self._projected_steps_sum += current.projected_steps
            self._projected_seconds_sum += current.projected_seconds
            self._update_max_run_steps(current)

    def on_job_start(self, request: RunRequest) -> None:
        """Count the estimated cost of `request` as committed until its job ends."""
        self._start_times[request] = time.time()

    def on_job_end(self, request: RunRequest, train_seconds: float) -> None:
        """Release the commitment for `request`, whose job trained for `train_seconds`."""
        overhead = time.time() - self._start_times.pop(request) - train_seconds
        if request.trial.is_run_finished(request.seed):
            self._finish_overheads.append(overhead)
        else:
            self._pause_overheads.append(overhead)

    def is_within_budget(self, request: RunRequest) -> bool:
        """Return whether `request` is expected to reach its target within the budget."""
        return self._is_run_within_budget(request.trial, request.seed, request.target_progress)

    def is_new_trial_within_budget(self, target_progress: float = 1.0) -> bool:
        """Return whether a new trial's first run is expected to reach `target_progress`."""
        return self._is_run_within_budget(None, None, target_progress)

    def estimate_remaining_runs(self) -> float:
        """Return how many average runs still fit, or infinity before any has reported its cost."""
        if not (self.is_limited and self._recorded_run_count):
            return math.inf
        now = time.time()
        committed_seconds = sum(
            max(0, start_time + self._estimate_request_seconds(request) - now)
            for request, start_time in self._start_times.items()
        )
        job_seconds = self._get_search_seconds_left() * self._job_count - committed_seconds
        runs_by_time = job_seconds / max(self._estimate_seconds(), _MIN_RUN_SECONDS)
        runs_by_steps = (
            self._get_search_steps_left() * self._recorded_run_count / self._projected_steps_sum
        )
        return max(0, min(runs_by_time, runs_by_steps))

    def _update_max_run_steps(self, status: RunStatus) -> None:
        # Extrapolating from a low `progress` overestimates `projected_steps`, so once any run has
        # finished, only finished runs update `_max_run_steps`.
        if status.is_finished and not self._has_finished_run:
            self._has_finished_run = True
            self._max_run_steps = status.projected_steps
        elif status.is_finished or not self._has_finished_run:
            self._max_run_steps = max(self._max_run_steps, status.projected_steps)

    def _is_run_within_budget(
        self, trial: Trial | None, seed: int | None, target_progress: float
    ) -> bool:
        if not self.is_limited:
            return True
        if not (self._recorded_run_count or self._start_times):
            return time.time() < self.deadline
        if self._estimate_steps(trial, seed, target_progress) > self._get_search_steps_left():
            return False
        seconds = self._estimate_seconds(trial, seed, target_progress)
        return seconds < self._get_search_seconds_left()

    def _estimate_steps(
        self, trial: Trial | None = None, seed: int | None = None, target_progress: float = 1.0
    ) -> float:
        """Estimate the steps that take a run, by default a new one, to `target_progress`.

        The estimate is high on purpose: episodes may grow as long as in the most expensive run.
        """
        run_steps = self._max_run_steps or self._train_steps_per_run
        spent_steps = 0
        if trial is not None and seed in trial.runs:
            run_steps = max(run_steps, trial.runs[seed].projected_steps)
            spent_steps = trial.runs[seed].total_steps
        return max(0, target_progress * run_steps - spent_steps)

    def _estimate_seconds(
        self, trial: Trial | None = None, seed: int | None = None, target_progress: float = 1.0
    ) -> float:
        """Estimate the seconds that take a run, by default a new one, to `target_progress`."""
        progress = 0.0
        if trial is not None and seed is not None:
            progress = trial.get_progress(seed)
        if target_progress == 1:
            overheads = self._finish_overheads or self._pause_overheads
        else:
            overheads = self._pause_overheads or self._finish_overheads
        # The low median ignores the occasional job that also compiles kernels.
        overhead = statistics.median_low(overheads) if overheads else 0.0
        remaining_fraction = max(0, target_progress - progress)
        return SAFETY_FACTOR * remaining_fraction * self._estimate_run_seconds(trial) + overhead

    def _estimate_request_seconds(self, request: RunRequest) -> float:
        return self._estimate_seconds(request.trial, request.seed, request.target_progress)

    def _estimate_run_seconds(self, trial: Trial | None) -> float:
        """Estimate a whole run's seconds from runs with the same parameters, or else all runs."""
        if trial is not None:
            # A holdout trial has the number of the search trial that it reruns.
            run_seconds = [
                status.projected_seconds
                for candidate in (trial, *self._holdout_candidates)
                if candidate is not None and candidate.number == trial.number
                for status in candidate.runs.values()
            ]
            if run_seconds:
                return statistics.fmean(run_seconds)
        return self._projected_seconds_sum / max(1, self._recorded_run_count)

    def _count_reserved_seeds(self, total_budget: float, cost_per_seed: float) -> int:
        """Return the holdout seeds to reserve. Both arguments are in steps, or in seconds."""
        if self._is_holdout_fixed or not cost_per_seed or total_budget == math.inf:
            return self._holdout_seed_count
        affordable_count = int(_MAX_HOLDOUT_FRACTION * total_budget / cost_per_seed)
        return min(self._holdout_seed_count, max(MIN_HOLDOUT_SEEDS, affordable_count))

    def _get_search_steps_left(self) -> float:
        """Return the steps that are neither spent, committed nor reserved for the holdout."""
        committed_steps = sum(
            self._estimate_steps(request.trial, request.seed, request.target_progress)
            for request in self._start_times
        )
        if not self._recorded_run_count:
            return _MAX_UNMEASURED_FRACTION * self.max_steps - committed_steps - self._get_margin()
        steps_per_seed = SAFETY_FACTOR * len(self._holdout_candidates) * self._estimate_steps()
        reserved_steps = self._count_reserved_seeds(self.max_steps, steps_per_seed) * steps_per_seed
        reserved_steps += self._get_margin()
        return self.max_steps - self.spent_steps - committed_steps - reserved_steps

    def _get_margin(self) -> float:
        """Return the steps by which the last runs could exceed their estimate, within a limit."""
        excess_steps = max(0, self._step_bound_per_run - self._estimate_steps())
        return min(self._job_count * excess_steps, _MAX_MARGIN_FRACTION * self.max_steps)

    def _get_search_seconds_left(self) -> float:
        """Return the wall-clock seconds until the holdout has to start."""
        seconds_left = self.deadline - time.time()
        run_seconds = [self._estimate_seconds(trial) for trial in self._holdout_candidates]
        if not (run_seconds and self._holdout_seed_count):
            return seconds_left
        total_job_seconds = seconds_left * self._job_count + self._spent_seconds
        seconds_per_seed = sum(run_seconds)
        seed_count = self._count_reserved_seeds(total_job_seconds, seconds_per_seed)
        parallel_seconds = seed_count * seconds_per_seed / self._job_count
        # The other jobs may be idle while the longest run ends.
        tail_seconds = max(run_seconds) * (1 - 1 / self._job_count)
        return seconds_left - parallel_seconds - tail_seconds
