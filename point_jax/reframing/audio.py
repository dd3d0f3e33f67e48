"""Copies or re-encodes a video's audio tracks, on the timeline of its frames."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer, OutputContainer

from data_pipelines.errors import UserError
from data_pipelines.video import decoding
from data_pipelines.video.audio_packets import TimedPacket, read_audio_packets
from data_pipelines.video.resampling import MAX_DRIFT_SECONDS, TrackResampler, get_audio_format
from data_pipelines.video.timeline import Segment

_LOGGER = logging.getLogger(__name__)

_COPYABLE_CODECS = ("aac", "mp3", "ac3", "eac3", "alac")  # which each output format can hold
_MIN_COPYABLE_RATE = 16_000  # MP4 holds no MP3 below it
_SAMPLE_RATE = 48_000


class AudioPlan(NamedTuple):
    """What the output does with the audio of a video.

    Attributes:
        segments: The video's timeline.
        is_copied: For each decodable track's stream index, whether its packets can be copied.
    """

    segments: Sequence[Segment]
    is_copied: dict[int, bool]


def plan_audio(video: Path) -> AudioPlan:
    """Decodes the audio once. A track is copied only if it is intact, continuous and uniform.

    Raises:
        UserError: The video has audio, and none of it can be decoded.
    """
    with decoding.open_video(video) as source:
        if not source.streams.audio:
            return AudioPlan((), {})
        segments = decoding.read_segments(video)
        tracks = {track.index: track for track in source.streams.audio if track.codec_context}
        scans = {index: _TrackScan() for index in tracks}
        for timed_packet in read_audio_packets(source, list(tracks), segments):
            scans[timed_packet.packet.stream_index].add_packet(timed_packet)
        is_copied = {
            index: scan.is_uniform and _has_copyable_codec(tracks[index])
            for index, scan in scans.items()
            if scan.formats
        }
        is_empty = [not (scan.formats or scan.error_count) for scan in scans.values()]
        lost_count = len(source.streams.audio) - len(is_copied) - sum(is_empty)
    if lost_count and not is_copied:
        raise UserError(f"The audio of {video} cannot be decoded; convert it to AAC, or remove it.")
    if lost_count:
        _LOGGER.info(f"Left out {lost_count} audio tracks that cannot be decoded.")
    if error_count := sum(scans[index].error_count for index in is_copied):
        _LOGGER.info(f"{error_count} corrupt audio packets of {video} become silence.")
    return AudioPlan(segments, is_copied)


@dataclasses.dataclass
class _TrackScan:
    formats: set[tuple[Any, ...]] = dataclasses.field(default_factory=set)
    error_count: int = 0
    is_continuous: bool = True
    expected_time: float | None = None

    @property
    def is_uniform(self) -> bool:
        return len(self.formats) == 1 and self.is_continuous and not self.error_count

    def add_packet(self, timed_packet: TimedPacket) -> None:
        frames = timed_packet.decode_frames()
        self.error_count += frames is None
        self.is_continuous &= timed_packet.decoder is None
        self.formats.update(map(get_audio_format, frames or ()))
        if self.expected_time is not None:
            self.is_continuous &= abs(timed_packet.time - self.expected_time) <= MAX_DRIFT_SECONDS
        self.expected_time = timed_packet.time + timed_packet.duration


class AudioWriter:
    """Copies or encodes each track of `plan`. `origin` is the timeline's time of the output's 0."""

    def __init__(
        self, source: InputContainer, target: OutputContainer, plan: AudioPlan, origin: float
    ) -> None:
        self._target, self._origin = target, origin
        self._packets = read_audio_packets(source, list(plan.is_copied), plan.segments)
        self._time = -math.inf
        self._streams: dict[int, Any] = {}
        self._resamplers: dict[int, TrackResampler] = {}
        for index, is_copied in plan.is_copied.items():
            track: Any = source.streams[index]
            if is_copied:
                stream = target.add_stream_from_template(track)
            else:
                stream = target.add_stream("aac", _SAMPLE_RATE, layout="stereo")
                self._resamplers[index] = TrackResampler("stereo", _SAMPLE_RATE)
            self._streams[index] = stream
            stream.disposition = track.disposition
            stream.metadata["language"] = track.language or "und"
        self._last_timestamps = dict.fromkeys(self._streams, -math.inf)

    def write_until(self, time: float) -> None:
        """Writes the audio up to `time` in the output."""
        while self._time < time and (timed_packet := next(self._packets, None)):
            index, self._time = timed_packet.packet.stream_index, timed_packet.time - self._origin
            if resampler := self._resamplers.get(index):
                self._encode_frames(resampler.resample_packet(timed_packet, self._time), index)
            # Drops the packets before time 0, except the priming, which an edit list trims.
            elif self._time > -1.5 * timed_packet.duration:
                self._copy_packet(timed_packet.packet, index)

    def finish_tracks(self) -> None:
        for index, resampler in self._resamplers.items():
            self._encode_frames([*resampler.flush_frames(), None], index)

    def _encode_frames(self, frames: Iterable[av.AudioFrame | None], index: int) -> None:
        for frame in frames:
            self._target.mux(self._streams[index].encode(frame))

    def _copy_packet(self, packet: av.Packet, index: int) -> None:
        timestamp = round(self._time / (packet.time_base or 1))
        packet.pts = packet.dts = int(max(timestamp, self._last_timestamps[index] + 1))
        self._last_timestamps[index] = packet.pts
        packet.stream = self._streams[index]
        self._target.mux(packet)


def _has_copyable_codec(track: av.AudioStream) -> bool:
    name = track.codec_context.codec.canonical_name
    return name in _COPYABLE_CODECS and track.codec_context.sample_rate >= _MIN_COPYABLE_RATE
