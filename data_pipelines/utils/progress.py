"""Progress bars, which are shown only on a terminal, and progress in the log."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

_LOGGER = logging.getLogger(__name__)
_LOG_INTERVAL_SECONDS = 10


class _Timed(Protocol):
    @property
    def time(self) -> float: ...


Timed = TypeVar("Timed", bound=_Timed)


def create_progress_bar(
    label: str, total: int, items: Iterable[Any] | None = None, **options: Any
) -> tqdm:
    """Returns a bar that wraps `items` or, without them, is updated manually.

    `options` go to tqdm.
    """
    options = {"leave": False, "unit": "image"} | options
    return tqdm(items, label, total, disable=None, **options)


def report_video_progress(label: str, duration: float, frames: Iterable[Timed]) -> Iterator[Timed]:
    """Yields `frames`, and shows their time on a bar or, without a terminal, in the log.

    `duration` is the video's length in seconds, or 0 if it is unknown.
    """
    log_time = -_LOG_INTERVAL_SECONDS
    with create_progress_bar(label, round(duration), unit="s") as bar:
        for frame in frames:
            bar.update(int(frame.time) - bar.n)
            if bar.disable and time.monotonic() >= log_time + _LOG_INTERVAL_SECONDS:
                log_time = int(time.monotonic())
                total = f" of {duration:.0f}" if frame.time < duration else ""
                _LOGGER.info(f"{label}: {frame.time:.0f}{total} s of the video.")
            yield frame
