"""Measures how long the devices are idle because the next batch is not ready."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")


class InputWaitTimer(ThreadPoolExecutor):
    """Times the training loop's waits for input. Its thread records when each step finishes.

    A wait counts only from the end of the previous step, since the devices are busy until then.
    The wait for the first batch is start-up, and does not count.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._wait_start = self._wait_end = 0.0
        self._previous_finish_time: float | None = None

    def time_batches(self, batches: Iterable[Item]) -> Iterator[Item]:
        self._wait_start = time.perf_counter()
        for batch in batches:
            self._wait_end = time.perf_counter()
            yield batch
            self._wait_start = time.perf_counter()

    def record_step(self, result: Any) -> Future[float]:
        """Takes a result of the step on the latest batch. Returns the idle seconds before it."""
        return self.submit(self._wait_for_step, result, self._wait_start, self._wait_end)

    def _wait_for_step(self, result: Any, wait_start: float, wait_end: float) -> float:
        idle_start = max(wait_start, self._previous_finish_time or wait_end)
        jax.block_until_ready(result)
        self._previous_finish_time = time.perf_counter()
        return max(wait_end - idle_start, 0)
