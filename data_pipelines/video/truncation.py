"""Detects a video file that is shorter than its header states, as after an interrupted copy."""

from pathlib import Path
from typing import IO

import av
from av.container import InputContainer

from data_pipelines.video.timeline import has_discontinuities

_MAX_MISSING_SECONDS = 0.5
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")


def find_stated_length(video: Path, container: InputContainer, end_time: float) -> float | None:
    """Returns the stated seconds of a truncated file, or None if the file is complete.

    Args:
        video: The file.
        container: The opened `video`.
        end_time: The latest time at which a packet of any stream ends.
    """
    if has_discontinuities(container):  # FFmpeg only estimates the length of these formats
        return None
    stated_seconds = (container.duration or 0) / av.time_base
    name = container.format.name
    if name == "avi":  # FFmpeg scales an AVI's duration to the bytes that remain
        lengths = (
            float(stream.frames * (stream.time_base or 0)) for stream in container.streams.video
        )
        stated_seconds = max([stated_seconds, *lengths])
    if end_time >= stated_seconds - _MAX_MISSING_SECONDS:
        return None
    # A long last frame or an edit list also leaves time without packets, so the bytes decide.
    stated_bytes = None
    if name.startswith("mov"):
        entries = (
            stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)
        )
        stated_bytes = max((entry.pos + entry.size for entry in entries), default=None)
    elif name.startswith("matroska"):
        with video.open("rb") as file:
            stated_bytes = _read_matroska_size(file)
    is_complete = stated_bytes is not None and stated_bytes <= video.stat().st_size
    return None if is_complete else stated_seconds


def _read_matroska_size(file: IO[bytes]) -> int | None:
    """Returns the byte at which the segment ends, or None if the header does not say."""
    header = file.read(1024)
    start = header.find(_MATROSKA_SEGMENT_ID) + len(_MATROSKA_SEGMENT_ID)
    if not len(_MATROSKA_SEGMENT_ID) <= start < len(header):
        return None
    length = 9 - header[start].bit_length()  # of a variable-length integer
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(header[start : start + length]) & unknown
    return None if size == unknown else start + length + size
