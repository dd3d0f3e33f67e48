"""Maps a file's timestamps to one continuous timeline, which all of its streams share."""

import dataclasses
import math
from collections.abc import Sequence

import av
from av.container import InputContainer

# A longer step back starts another recording. Decoding order alone causes shorter ones.
MAX_BACKWARD_SECONDS = 0.5
# The threshold of `ffmpeg` for formats, such as MPEG-TS, whose timestamps may be discontinuous.
_MAX_DISCONTINUOUS_GAP_SECONDS = 10
_MAX_GAP_SECONDS = 6 * 3600  # the longest frame that MP4 can hold, at 90 kHz
_SEGMENT_MARGIN_SECONDS = 10
_MAX_REORDERED_FRAMES = 3


@dataclasses.dataclass
class Segment:
    """A run of video packets whose timestamps are continuous.

    Attributes:
        offset: The seconds to add to the timestamps of all streams within it.
        start: Its first presentation time, without `offset`.
        end: The end of its last frame, without `offset`.
        last_byte: The position of its last packet in the file.
    """

    offset: float
    start: float
    end: float
    last_byte: int = 0


def has_discontinuities(container: InputContainer) -> bool:
    """Returns True for formats that recorders concatenate or cut anywhere, such as MPEG-TS."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class Timeline:
    """Splits the video stream into segments, and closes the gaps and overlaps between them.

    Attributes:
        segments: The segments of the packets so far.
    """

    def __init__(self, container: InputContainer, period: float) -> None:
        """`period` is the duration in seconds of a packet that states none."""
        self.segments: list[Segment] = []
        self._period = period
        is_discontinuous = has_discontinuities(container)
        self._max_gap = _MAX_DISCONTINUOUS_GAP_SECONDS if is_discontinuous else _MAX_GAP_SECONDS
        self._last_decode_time = math.nan

    def shift_packet(self, packet: av.Packet) -> None:
        """Moves the next video packet onto the timeline, in place."""
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is None or not packet.time_base:
            return
        time_base = float(packet.time_base)
        time, duration = timestamp * time_base, (packet.duration or 0) * time_base or self._period
        decode_time = math.nan if packet.dts is None else packet.dts * time_base
        if not self.segments:
            self.segments.append(Segment(0, time, time))
        segment = self.segments[-1]
        steps_back = decode_time < self._last_decode_time - MAX_BACKWARD_SECONDS
        if steps_back or time > segment.end + self._max_gap:
            start = time - self._estimate_lead(packet, time - decode_time)
            segment = Segment(segment.offset + segment.end - start, start, time)
            self.segments.append(segment)
        elif len(self.segments) > 1 and time < segment.start - self._max_gap:
            segment = self.segments[-2]  # a B-frame from before the gap
        if packet.dts is not None:
            self._last_decode_time = decode_time
        segment.end = max(segment.end, time + min(duration, self._max_gap))
        segment.last_byte = max(segment.last_byte, packet.pos or 0)
        shift = round(segment.offset / time_base)
        packet.pts = None if packet.pts is None else packet.pts + shift
        packet.dts = None if packet.dts is None else packet.dts + shift

    def _estimate_lead(self, first: av.Packet, delay: float) -> float:
        """Returns the seconds of frames that are shown before a segment's `first` packet.

        `delay` is its presentation time less its decoding time.
        """
        previous_delay = self.segments[-1].end - self._last_decode_time - self._period
        if abs(delay) < 1 and abs(previous_delay) < 1:
            return max(delay - previous_delay, 0)
        return 0 if first.is_keyframe else _MAX_REORDERED_FRAMES * self._period


class AudioClock:
    """Maps the timestamps of one audio stream to the timeline of the video's `segments`."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments or [Segment(0, 0, 0)]
        self._index = 0
        self._offset: float | None = None
        self._expected_time = 0.0

    def convert_time(self, time: float | None, duration: float, position: int | None) -> float:
        """Returns the timeline's time of the next packet, which is at the byte `position`."""
        time = self._expected_time if time is None else time
        step = time - self._expected_time
        has_left_segment = time > self._segments[self._index].end + MAX_BACKWARD_SECONDS
        if self._offset is None:
            self._index = self._find_segment(0, time, position) or 0
            self._offset = self._segments[self._index].offset
        elif step < -MAX_BACKWARD_SECONDS or (step > MAX_BACKWARD_SECONDS and has_left_segment):
            index = self._find_segment(self._index + 1, time, position)
            if index is not None:
                self._index, self._offset = index, self._segments[index].offset
            elif step < 0 or step > _MAX_DISCONTINUOUS_GAP_SECONDS:  # only the audio has jumped
                self._offset -= step
        self._expected_time = time + duration
        return time + self._offset

    def _find_segment(self, first_index: int, time: float, position: int | None) -> int | None:
        """Returns the first segment from `first_index` that can hold a packet, if any can."""
        for index in range(first_index, len(self._segments)):
            segment = self._segments[index]
            is_passed = index + 1 < len(self._segments) and (position or 0) > segment.last_byte
            if not is_passed and segment.start - _SEGMENT_MARGIN_SECONDS <= time <= segment.end:
                return index
        return None
