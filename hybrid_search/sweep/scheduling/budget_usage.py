"""The part of a sweep's spending that its run directories do not show, kept in `spent.json`."""

import json
import math
import time

from hybrid_search.analysis.sweep_usage import USAGE_FILE, read_sweep_usage
from hybrid_search.storage.files import FORMAT_VERSION, write_atomically
from hybrid_search.sweep.plan import SweepPlan

_SHUTDOWN_SECONDS = 3.0
_SHUTDOWN_FRACTION = 0.005
_MAX_SHUTDOWN_FRACTION = 0.25


class BudgetUsage:
    """The wall-clock time of a sweep and its env steps outside runs, summed over its restarts.

    Args:
        plan: The sweep's plan.
        start_time: The `time.time` at which the current command started.
        is_new: Whether the sweep has no runs yet, in which case stored usage is ignored.

    Attributes:
        overhead_steps: The env steps of the sweep's own probes and of its calibration.
        max_run_steps: The steps of one run whose episodes all reach the time limit, or 0.
        job_probe_steps: The steps with which each job probes its env, or 0 if they are unknown.
    """

    def __init__(self, plan: SweepPlan, start_time: float, *, is_new: bool) -> None:
        self._path = plan.directory / USAGE_FILE
        self._timeout = plan.sweeper.timeout
        usage = {} if is_new else read_sweep_usage(plan.directory)
        self._stored_seconds: float = usage.get("seconds", 0.0)
        self.overhead_steps = int(usage.get("sample_steps", 0))
        self.max_run_steps: int = usage.get("max_run_steps", 0)
        self.job_probe_steps: int = usage.get("job_probe_steps", 0)
        # When the sweep would have started if it had never been stopped.
        self._effective_start_time = start_time - self._stored_seconds

    @property
    def seconds(self) -> float:
        """The seconds that the sweep has run under a timeout."""
        if not self._timeout:
            return self._stored_seconds
        return time.time() - self._effective_start_time

    @property
    def deadline(self) -> float:
        """The `time.time` at which runs must pause for the sweep to end within its timeout."""
        if not self._timeout:
            return math.inf
        shutdown_seconds = min(
            _MAX_SHUTDOWN_FRACTION * self._timeout,
            _SHUTDOWN_SECONDS + _SHUTDOWN_FRACTION * self._timeout,
        )
        return self._effective_start_time + self._timeout - shutdown_seconds

    def save(self, total_steps: int) -> None:
        """Write `spent.json`. `total_steps` has the steps of all runs and `overhead_steps`."""
        usage = {
            "format_version": FORMAT_VERSION,
            "seconds": round(self.seconds, 1),
            "total_env_steps": total_steps,
            "sample_steps": self.overhead_steps,
            "max_run_steps": self.max_run_steps,
            "job_probe_steps": self.job_probe_steps,
        }
        write_atomically(self._path, json.dumps(usage))
