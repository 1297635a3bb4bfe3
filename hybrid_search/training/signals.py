"""Deferral of signals until the run is in a state that it can checkpoint."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Self

from hybrid_search.errors import SIGNAL_HANDLER_NOTE, SignalExit

# SIGUSR2 is Submitit's notice of preemption.
_HANDLED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
# `timeout` and job schedulers signal a process and then its process group. Two signals within
# this interval are a single request.
_DUPLICATE_SIGNAL_SECONDS = 0.2
_SIGNAL_EXIT_STATUS_BASE = 128
_STDERR_DESCRIPTOR = 2
_WAIT_MESSAGE = (
    b"\nWaiting for this iteration to end, to save a checkpoint. Signal again to exit at once.\n"
)


class SignalHandler:
    """A context manager that turns signals into exceptions, so that envs are closed.

    Within `defer`, it queues signals instead. Outside the main thread it does nothing.

    Attributes:
        pending: The numbers of the signals that have been deferred and not yet delivered.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        """Create the handler. If `quiet`, it prints no message when it defers a signal."""
        self.pending: list[int] = []
        self._quiet = quiet
        self._previous_handlers: dict[int, Any] = {}
        self._is_deferring = False
        self._first_signal_time = 0.0

    def __enter__(self) -> Self:
        """Install the handler."""
        if threading.current_thread() is not threading.main_thread():
            return self
        for signal_number in _HANDLED_SIGNALS:
            handler = signal.getsignal(signal_number)
            # An ignored signal stays ignored, such as SIGHUP under `nohup`.
            is_ignored = handler == signal.SIG_IGN and signal_number != signal.SIGINT
            if handler is not None and not is_ignored:
                previous_handler = signal.signal(signal_number, self._handle_signal)
                self._previous_handlers[signal_number] = previous_handler
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Restore the previous handlers."""
        self._restore_handlers()

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Queue signals in `pending`, and deliver any that remain when the context exits."""
        self._is_deferring = True
        try:
            yield
        except Exception:
            # Ctrl-C also ends an env's child processes, which may be the only cause of the error.
            self.deliver()
            raise
        finally:
            self._is_deferring = False
        self.deliver()

    def deliver(self) -> None:
        """Act on each pending signal. This returns only if their previous handlers return."""
        while self.pending:
            self._call_previous_handler(self.pending.pop(0))

    def _restore_handlers(self) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        """Defer the first signal, and act at once on a second request to exit."""
        handler = self._previous_handlers[signal_number]
        is_fatal = handler is signal.default_int_handler or not callable(handler)
        if not self._is_deferring:
            self._call_previous_handler(signal_number)
        elif not self.pending:
            self.pending.append(signal_number)
            self._first_signal_time = time.monotonic()
            if is_fatal and not self._quiet:
                with suppress(OSError):
                    os.write(_STDERR_DESCRIPTOR, _WAIT_MESSAGE)
        elif not is_fatal:
            self.pending.append(signal_number)
        elif signal_number == signal.SIGINT or not self._is_duplicate_signal():
            # If closing the env hangs too, a third signal has its original effect.
            self._restore_handlers()
            self._call_previous_handler(signal_number)

    def _is_duplicate_signal(self) -> bool:
        return time.monotonic() - self._first_signal_time <= _DUPLICATE_SIGNAL_SECONDS

    def _call_previous_handler(self, signal_number: int) -> None:
        """Do what the signal would have done, but exit by raising `SignalExit`."""
        handler = self._previous_handlers[signal_number]
        if not callable(handler):
            raise SignalExit(_SIGNAL_EXIT_STATUS_BASE + signal_number)
        try:
            handler(signal_number, None)
        except SystemExit as error:
            raise SignalExit(error.code) from None
        except Exception as error:
            error.add_note(SIGNAL_HANDLER_NOTE)
            raise
