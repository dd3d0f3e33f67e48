"""Order-preserving prefetching, which overlaps work in threads with its consumer."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import cv2

from data_pipelines.errors import PhotoError, UserError

_THREAD_COUNT = min(os.cpu_count() or 1, 16)

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item | UserError], batch_size: int = 1
) -> Iterator[Result | UserError]:
    """Applies `function` to each item in a thread pool, lazily and in order.

    Args:
        function: Is called from several threads.
        items: The inputs. A `UserError` among them is passed through.
        batch_size: The number of results that the consumer takes at once, all of which are
            prefetched.

    Yields:
        Each item's result, or the `UserError` that it raised. Running out of memory yields a
        `PhotoError`. Any other exception propagates.
    """

    def process_item(item: Item | UserError) -> Result | UserError:
        try:
            return item if isinstance(item, UserError) else function(item)
        except UserError as error:
            return type(error)(*error.args)  # drops the traceback, which references the pixels
        except MemoryError:
            return _make_memory_error(item)
        except cv2.error as error:
            if error.code != cv2.Error.StsNoMem:
                raise
            return _make_memory_error(item)

    pending: collections.deque[Future[Result | UserError]] = collections.deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for item in items:
            pending.append(pool.submit(process_item, item))
            if len(pending) >= _THREAD_COUNT + batch_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _make_memory_error(item: object) -> PhotoError:
    name = item if isinstance(item, Path) else getattr(item, "display_name", "an image")
    return PhotoError(f"There is not enough memory for {name}; scale it down, or free some.")


def prefetch_iterator(items: Iterator[Item]) -> Iterator[Item]:
    """Evaluates `items` one element ahead of the consumer, so that the device does not idle."""
    buffer: collections.deque[Item] = collections.deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > 1:
            yield buffer.popleft()
    yield from buffer


def map_batches(dispatch: Callable[[Item], Result], batches: Iterator[Item]) -> Iterator[Result]:
    """Applies `dispatch` to each batch in one background thread, one batch ahead of the consumer.

    Stacking a batch and copying it to a device release the GIL, so they overlap the consumer.
    """
    with ThreadPoolExecutor(1) as pool:
        for future in prefetch_iterator(pool.submit(dispatch, batch) for batch in batches):
            yield future.result()
