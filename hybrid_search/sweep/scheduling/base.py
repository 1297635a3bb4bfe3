"""The interface of a trial scheduler, which decides what run is trained next.

A scheduler decides from its trials alone, and those are loaded from the run directories. It
therefore has no state to save, and a killed sweep continues where it stopped.
"""

from collections.abc import Callable, Reversible
from typing import Protocol

from hybrid_search.sweep.results.trial import RunRequest, Trial
from hybrid_search.sweep.settings import DEFAULT_TRIAL_COUNT

_MAX_CONSECUTIVE_FAILED_TRIALS = DEFAULT_TRIAL_COUNT
_MAX_CONSECUTIVE_EXCLUDED_TRIALS = 100

type TrialFactory = Callable[[], Trial | None]
"""Creates the next trial. It returns None if the sampler has no trial to offer at present."""


class TrialScheduler(Protocol):
    """Chooses which run to train next, and how far."""

    def on_trial_result(self, trial: Trial) -> None:
        """Receive a trial when it has been loaded, and again whenever one of its runs stops."""

    def get_next_request(self) -> RunRequest | None:
        """Return the next run to train, or None if no run should start at present."""


def is_search_stalled(trials: Reversible[Trial]) -> bool:
    """Return whether the latest of `trials` are a long series of failed or excluded ones.

    Such trials cost next to nothing, so a budget alone would never end the search.
    """
    failed_count = 0
    excluded_count = 0
    for trial in reversed(trials):
        if trial.exclusion_reason:
            excluded_count += 1
        elif trial.is_healthy:
            break
        else:
            failed_count += 1
    return (
        failed_count >= _MAX_CONSECUTIVE_FAILED_TRIALS
        or excluded_count >= _MAX_CONSECUTIVE_EXCLUDED_TRIALS
    )
