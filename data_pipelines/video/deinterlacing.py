"""Deinterlaces frames with FFmpeg's `bwdif` filter, one output frame for each input frame."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Generic, TypeVar

import av
from av.filter import Graph

Metadata = TypeVar("Metadata")

_MIN_SIDE = 8


def deinterlace_frames(
    frames: Iterable[tuple[av.VideoFrame, Metadata]],
) -> Iterator[tuple[av.VideoFrame, Metadata]]:
    """Yields each frame with its metadata.

    Frames that are not flagged as interlaced are unchanged.
    """
    graph: _FilterGraph[Metadata] | None = None
    for frame, metadata in frames:
        if graph and graph.layout != _get_layout(frame):
            yield from graph.filter_frame(None)
            graph = None
        if not graph and frame.interlaced_frame and min(frame.width, frame.height) >= _MIN_SIDE:
            graph = _FilterGraph(frame)
        yield from graph.filter_frame((frame, metadata)) if graph else [(frame, metadata)]
    if graph:
        yield from graph.filter_frame(None)


def _get_layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class _FilterGraph(Generic[Metadata]):
    """The filter graph for frames of one `layout`. Its output lags its input by one frame."""

    def __init__(self, first: av.VideoFrame) -> None:
        self.layout = _get_layout(first)
        self._pending: collections.deque[Metadata] = collections.deque()
        self._frame_count = 0
        self._graph = Graph()
        arguments = (
            f"video_size={first.width}x{first.height}:pix_fmt={first.format.name}:time_base=1/25:"
            f"colorspace={first.colorspace}:range={first.color_range}"
        )
        self._graph.link_nodes(
            self._graph.add("buffer", arguments),
            self._graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            self._graph.add("buffersink"),
        ).configure()

    def filter_frame(
        self, item: tuple[av.VideoFrame, Metadata] | None
    ) -> Iterator[tuple[av.VideoFrame, Metadata]]:
        """Pushes a frame, or None to flush, and yields the frames that are ready."""
        frame = None
        if item:
            frame, metadata = item
            frame.pts, frame.time_base = self._frame_count, Fraction(1, 25)
            self._frame_count += 1
            self._pending.append(metadata)
        self._graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield self._graph.vpull(), self._pending.popleft()
