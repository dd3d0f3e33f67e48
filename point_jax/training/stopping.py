"""Converts SIGTERM and Ctrl-C into a stop at the same step on all processes."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from data_pipelines.errors import UserError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SYNC_INTERVAL_SECONDS = 2.0  # synchronizing drains the devices' queues
_DEBOUNCE_SECONDS = 2.0  # a terminal and a launcher may each forward one Ctrl-C


class StopRequest:
    """Records the first signal within its context. A later signal has its default effect."""

    def __init__(self, all_gather: Callable[[Any], list[Any]], process_count: int) -> None:
        """`all_gather` exchanges a value with the job's other processes."""
        self._all_gather = all_gather
        self._process_count = process_count
        self._signal = 0
        self._signal_time = 0.0
        self._handlers: dict[int, Any] = {}
        self._steps_since_sync = 0
        self._sync_interval = 1
        self._last_sync_time = time.monotonic()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it can handle signals
            self._handlers = {
                number: signal.signal(number, self._handle_signal) for number in _SIGNALS
            }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def poll_signal(self) -> int:
        """Returns the signal that any process received, or 0. Each must call it at every step."""
        self._steps_since_sync += 1
        is_due = self._process_count == 1 or self._steps_since_sync >= self._sync_interval
        return self.sync_signal() if is_due else 0

    def sync_signal(self) -> int:
        """Exchanges the received signals, or 0, and agrees on the step of the next exchange."""
        # Each process proposes the steps that fit in the interval, growing at most fourfold.
        elapsed = max(time.monotonic() - self._last_sync_time, 1e-6)
        fitting_steps = _SYNC_INTERVAL_SECONDS * self._steps_since_sync / elapsed
        proposed_interval = int(min(max(fitting_steps, 1), 4 * self._sync_interval))
        signals, proposals = zip(*self._all_gather([self._signal, proposed_interval]), strict=True)
        self._steps_since_sync = 0
        self._sync_interval = min(proposals)
        self._last_sync_time = time.monotonic()
        return max(signals)

    def raise_if_signalled(self) -> None:
        """Raises `UserError` if this process has received a signal, to abort a validation."""
        if self._signal:
            raise UserError("Stopping.")

    def _handle_signal(self, number: int, frame: object) -> None:
        if not self._signal:
            self._signal, self._signal_time = number, time.monotonic()
        elif time.monotonic() - self._signal_time > _DEBOUNCE_SECONDS:
            self.__exit__()
            signal.raise_signal(number)
