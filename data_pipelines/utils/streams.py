"""Helpers for composing lazy pipelines whose stages yield one result for each input."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from data_pipelines.errors import UserError

Context = TypeVar("Context")
Item = TypeVar("Item")
Result = TypeVar("Result")


def apply_stage(
    stage: Callable[[Iterator[Item]], Iterable[Result]], pairs: Iterable[tuple[Context, Item]]
) -> Iterator[tuple[Context, Result]]:
    """Streams items through `stage`, and pairs each result with its item's context.

    Args:
        stage: Yields one result for each item, in order. It may read any number of items ahead.
        pairs: Each item's context, and the item. A context is retained until its result is yielded.

    Raises:
        ValueError: `stage` yielded fewer results than there are items.
    """
    pending: collections.deque[Context] = collections.deque()

    def iter_items() -> Iterator[Item]:
        for context, item in pairs:
            pending.append(context)
            yield item

    items = iter_items()
    for result in stage(items):
        yield pending.popleft(), result
    next(items, None)  # An item that the stage never read becomes pending.
    if pending:
        raise ValueError(f"{stage!r} yielded fewer results than there are items.")


def iter_batches(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Yields consecutive lists of `batch_size` items. The last may be shorter."""
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, batch_size)), [])


def raise_first_error(results: Iterable[Result | UserError]) -> Iterator[Result]:
    """Yields `results` up to the first `UserError`, which it raises."""
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result
