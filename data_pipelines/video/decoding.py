"""Decodes videos with PyAV, a frame at a time and as a player shows them."""

import collections
import contextlib
import errno
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from data_pipelines.errors import PhotoError
from data_pipelines.images.errors import make_read_error
from data_pipelines.utils import paths
from data_pipelines.video import truncation
from data_pipelines.video.deinterlacing import deinterlace_frames
from data_pipelines.video.frame import DisplayTransform, Frame, read_display_transform
from data_pipelines.video.timeline import Segment, Timeline, has_discontinuities

MAX_FRAME_PIXELS = 70_000_000  # twice 8K
# An allowlist, since FFmpeg's playlist formats would open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf"
_TIME_TOLERANCE = 1e-3
_MAX_PACKET_GAP_BYTES = 256  # between two Matroska packets, besides those of lost frames


class _Timing(NamedTuple):
    time: float
    duration: float
    follows_loss: bool


@contextlib.contextmanager
def open_video(video: Path) -> Iterator[InputContainer]:
    """Opens a file that has a video stream within `MAX_FRAME_PIXELS`."""
    if paths.is_image(video):
        raise PhotoError(f"{video} is an image; name a video.")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(video.open("rb"))
            container = av.open(file, "r", container_options={"format_whitelist": _FORMATS})
        except av.FFmpegError as error:
            raise _make_decode_error(video, error.strerror) from None
        except OSError as error:
            if error.errno == errno.EINVAL:  # it was asked to seek before the file's start
                raise _make_decode_error(video, "it is too short") from None
            raise make_read_error(video, error) from None
        stack.enter_context(container)
        stream = select_video_stream(container, video)
        _check_frame_size(video, *_get_size(stream), stream.sample_aspect_ratio)
        stream.codec_context.options["max_pixels"] = str(2 * MAX_FRAME_PIXELS)  # for later frames
        yield container


def select_video_stream(container: InputContainer, video: Path) -> av.VideoStream:
    """Returns the default video stream or else the largest, as players do, but never cover art."""
    flags = av.stream.Disposition
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context and not stream.disposition & flags.attached_pic
    ]
    if not streams:
        raise PhotoError(f"{video} has no video stream that can be decoded; name a video.")
    return max(
        streams,
        key=lambda stream: (bool(stream.disposition & flags.default), math.prod(_get_size(stream))),
    )


def _get_size(stream: av.VideoStream) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


def get_frame_period(stream: av.VideoStream) -> float:
    return float(1 / (stream.guessed_rate or 25))


def read_frames(video: Path) -> Iterator[Frame]:
    """Yields every frame.

    Raises:
        PhotoError: The file is corrupt or truncated. The frames before that are yielded first.
    """
    with open_video(video) as container:
        reader = _VideoReader(video, container)
        start_time, display = 0.0, None
        for index, (stored, timing) in enumerate(reader.decode_packets(reader.read_packets())):
            if display is None:
                start_time, display = timing.time, read_display_transform(reader.stream, stored)
            yield _build_frame(video, index, start_time, timing, stored, display)
        if display is None:
            raise _make_decode_error(video, "it has no frame")
        if stated_seconds := truncation.find_stated_length(video, container, reader.end_time):
            cause = f"it is truncated at {reader.end_time:.1f} of {stated_seconds:.1f} s"
            raise _make_decode_error(video, cause)


def read_frame_at(video: Path, time: float) -> Frame:
    """Returns the frame of this `Frame.time`, decoding only from the key frame before it."""
    first = next(read_frames(video))
    target = first.timeline_time + time
    with open_video(video) as container, contextlib.suppress(av.FFmpegError, PhotoError):
        reader = _VideoReader(video, container)
        if not has_discontinuities(container):  # where timestamps repeat, seeking is ambiguous
            container.seek(round(target / (reader.stream.time_base or 1)), stream=reader.stream)
        for stored, timing in reader.decode_packets(_skip_to(reader.read_packets(), target)):
            if abs(timing.time - target) < _TIME_TOLERANCE:
                return _build_frame(video, -1, first.timeline_time, timing, stored, first.display)
            if timing.time > target:
                break
    for frame in read_frames(video):  # some formats cannot seek exactly
        if frame.time > time - _TIME_TOLERANCE:
            return frame
    raise PhotoError(f"{video} has changed since it was ranked; rank it again.")


def read_duration(video: Path) -> float:
    """Returns the length that the file states, or 0."""
    with contextlib.suppress(PhotoError), open_video(video) as container:
        return (container.duration or 0) / av.time_base
    return 0


def read_segments(video: Path) -> list[Segment]:
    """Returns the segments of the video's timeline, without decoding."""
    with open_video(video) as container:
        stream = select_video_stream(container, video)
        timeline = Timeline(container, get_frame_period(stream))
        for packet in container.demux(stream):
            timeline.shift_packet(packet)
    return timeline.segments


def _build_frame(
    video: Path,
    index: int,
    start_time: float,
    timing: _Timing,
    stored: av.VideoFrame,
    display: DisplayTransform,
) -> Frame:
    _check_frame_size(video, stored.width, stored.height, display.pixel_aspect)
    return Frame(video, index, round(timing.time - start_time, 6), *timing, stored, display)


def _skip_to(packets: Iterator[av.Packet], time: float) -> Iterator[av.Packet]:
    """Skips to the next to last key frame before `time`, as a deinterlacer needs neighbors."""
    groups: collections.deque[list[av.Packet]] = collections.deque([[]], maxlen=2)
    for packet in packets:
        is_later = packet.pts is not None and packet.pts * (packet.time_base or 0) > time
        if packet.is_keyframe and not is_later:
            groups.append([])
        groups[-1].append(packet)
        if is_later:
            break
    return itertools.chain(*groups, packets)


class _VideoReader:
    """Demuxes and decodes the video stream.

    Attributes:
        end_time: The latest time at which a packet of any stream so far ends, as it is stored.
    """

    def __init__(self, video: Path, container: InputContainer) -> None:
        self.stream = select_video_stream(container, video)
        self.end_time = 0.0
        self._video, self._container = video, container
        self._period = get_frame_period(self.stream)
        self._timeline = Timeline(container, self._period)
        self._has_lost_data = False
        self._first_time, self._last_time = math.nan, -math.inf

    def read_packets(self) -> Iterator[av.Packet]:
        """Yields the video packets, with their timestamps on the timeline."""
        is_matroska = self._container.format.name.startswith("matroska")
        next_byte = math.inf
        for packet in self._container.demux():
            if packet.pts is not None and packet.time_base:
                end_time = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self.end_time = max(self.end_time, end_time)
            if is_matroska and packet.pos is not None:  # its demuxer skips corrupt data silently
                self._has_lost_data |= packet.pos > next_byte + _MAX_PACKET_GAP_BYTES
                is_laced = packet.pos < next_byte < math.inf
                next_byte = (next_byte if is_laced else packet.pos) + packet.size
            if packet.stream is self.stream and packet.size:  # an empty one would end decoding
                self._has_lost_data |= packet.is_corrupt
                self._timeline.shift_packet(packet)
                yield packet

    def decode_packets(
        self, packets: Iterable[av.Packet]
    ) -> Iterator[tuple[av.VideoFrame, _Timing]]:
        try:
            yield from deinterlace_frames(self._add_timings(self._decode_intact(packets)))
        except av.FFmpegError as error:
            raise self._make_error(error.strerror) from None

    def _decode_intact(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        """Drops the undecodable frames at either end, as a recording may be cut anywhere."""
        has_valid_frame, cause, packets_after_error = False, None, 0
        for packet in itertools.chain(packets, [None]):
            if cause and packet is not None:
                packets_after_error += 1
                if packets_after_error > self.stream.codec_context.reorder_depth:
                    raise self._make_error(cause)
            try:
                decoded = self.stream.decode(packet)
            except av.InvalidDataError as error:
                cause = error.strerror if has_valid_frame else None
                continue
            for frame in decoded:
                if frame.is_corrupt and has_valid_frame:
                    cause = "it is corrupt"
                elif not frame.is_corrupt:
                    has_valid_frame = True
                    yield frame
        # A format without discontinuities states its end, so an error there is corruption.
        if cause and not has_discontinuities(self._container):
            raise self._make_error(cause)

    def _add_timings(
        self, decoded: Iterable[av.VideoFrame]
    ) -> Iterator[tuple[av.VideoFrame, _Timing]]:
        time_base, follows_loss = float(self.stream.time_base or 0), False
        for frame in decoded:
            # AVI has no presentation timestamps, and FFmpeg's guesses are out of order.
            timestamp = frame.dts if self._container.format.name == "avi" else frame.pts
            expected = self._last_time + self._period
            time = max(expected, 0) if timestamp is None else timestamp * time_base
            if math.isnan(self._first_time):
                self._first_time = time
            elif self._has_lost_data and time > expected + self._period / 2:
                follows_loss = True
            self._last_time = max(time, self._last_time + _TIME_TOLERANCE)
            duration = (frame.duration or 0) * time_base or self._period
            yield frame, _Timing(self._last_time, duration, follows_loss)

    def _make_error(self, cause: object) -> PhotoError:
        seconds = 0 if math.isnan(self._first_time) else self._last_time - self._first_time
        return _make_decode_error(self._video, f"{cause}, at about {seconds:.1f} s")


def _check_frame_size(video: Path, width: int, height: int, pixel_aspect: object) -> None:
    if width * height * max(float(pixel_aspect or 1), 1) > MAX_FRAME_PIXELS:  # type: ignore[arg-type]
        raise PhotoError(
            f"{video} has frames of {width}×{height} pixels; the limit is "
            f"{MAX_FRAME_PIXELS // 10**6} megapixels. Scale it down."
        )


def _make_decode_error(video: Path, cause: object) -> PhotoError:
    return PhotoError(f"{video} cannot be decoded as a video ({cause}); replace the file.")
