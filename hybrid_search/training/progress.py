"""A progress bar on a terminal or in a notebook, and occasional plain lines in a log."""

import math
import sys
import time
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 10.0
_REFRESH_INTERVAL_SECONDS = 0.1
_NOTEBOOK_WIDTH = 120
# The status text is passed as `unit`, because tqdm would put a comma before `postfix`.
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {unit}"


class ProgressBar:
    """Shows a completed fraction and a status text on stderr."""

    def __init__(self, title: str, *, quiet: bool = False) -> None:
        """Create the bar. If `quiet`, it prints nothing."""
        self._title = title
        self._quiet = quiet
        self._bar = None if quiet else _create_tqdm_bar(title)
        self._interval = _LOG_INTERVAL_SECONDS if self._bar is None else _REFRESH_INTERVAL_SECONDS
        self._next_update_time = math.inf if quiet else 0.0

    @property
    def is_due(self) -> bool:
        """Whether the refresh interval has passed since the last `update`."""
        return time.monotonic() >= self._next_update_time

    def update(self, fraction: float, status: str, seconds_left: float | None) -> None:
        """Show the progress.

        Args:
            fraction: The completed fraction. Values above 1 are shown as 100%.
            status: The text beside the bar.
            seconds_left: The estimated remaining time, if known.
        """
        if self._quiet:
            return
        self._next_update_time = time.monotonic() + self._interval
        fraction = min(fraction, 1)
        if seconds_left is not None:
            status += f", {tqdm.format_interval(max(0, seconds_left))} left"
        if self._bar is None:
            print(f"{self._title} {fraction:.0%}: {status}", file=sys.stderr, flush=True)
        else:
            self._bar.n = fraction
            self._bar.unit = status
            self._bar.refresh()

    def write_line(self, line: str) -> None:
        """Print a line without disturbing the bar."""
        if not self._quiet:
            tqdm.write(line, sys.stderr)

    def close(self) -> None:
        """Leave the bar as it is and move to the next line."""
        if self._bar is not None:
            self._bar.close()


def _create_tqdm_bar(title: str) -> tqdm | None:
    """Create a tqdm bar, or return None if stderr is neither a terminal nor a notebook."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    if not (is_notebook or sys.stderr.isatty()):
        return None
    width_options: Any = {"ncols": _NOTEBOOK_WIDTH} if is_notebook else {"dynamic_ncols": True}
    return tqdm(desc=title, total=1, unit="", bar_format=_BAR_FORMAT, **width_options)
