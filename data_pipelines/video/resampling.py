"""Resamples an audio track to one format, padded and trimmed so that it follows its timestamps."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from data_pipelines.video.audio_packets import TimedPacket

MAX_DRIFT_SECONDS = 0.03
_MAX_SILENCE_SECONDS = 60  # a longer gap is not filled, which bounds the work


class TrackResampler:
    """Converts packets to planar float frames, whose `pts` counts the samples since time 0."""

    def __init__(self, layout: str, sample_rate: int) -> None:
        self._layout, self._sample_rate = layout, sample_rate
        self._resampler: av.AudioResampler | None = None
        self._format: tuple[Any, ...] = ()
        self._input_seconds = 0.0
        self._sample_count = 0
        self._max_gap = 0.0  # a shorter gap is not filled, as the timestamps may be rounded

    def resample_packet(self, timed_packet: TimedPacket, time: float) -> Iterator[av.AudioFrame]:
        """Yields the frames of the next packet, which starts at `time`, after any silence."""
        packet, frames = timed_packet.packet, timed_packet.decode_frames()
        if frames is None:
            self._max_gap = 0
        for frame in frames or ():
            duration = frame.samples / frame.sample_rate
            # The decoder skips a track's priming samples, and moves the timestamp past them.
            if frame.pts is not None and packet.pts is not None:
                skipped = float((frame.pts - packet.pts) * (packet.time_base or 0))
                time += skipped if 0 < skipped < 0.1 and not self._input_seconds else 0
            gap = time - self._input_seconds
            time += duration
            if gap < -MAX_DRIFT_SECONDS:
                continue
            if gap > self._max_gap:
                yield from self._fill_gap(gap)
            self._max_gap = MAX_DRIFT_SECONDS
            if not self._resampler or self._format != get_audio_format(frame):
                yield from self.flush_frames()
                self._resampler = av.AudioResampler("fltp", self._layout, self._sample_rate)
                self._format = get_audio_format(frame)
            frame.pts = None
            yield from self._add_timestamps(self._resampler.resample(frame))
            self._input_seconds += duration

    def flush_frames(self) -> Iterator[av.AudioFrame]:
        if self._resampler:
            yield from self._add_timestamps(filter(None, self._resampler.resample(None)))
            self._resampler = None

    def _fill_gap(self, seconds: float) -> Iterator[av.AudioFrame]:
        yield from self.flush_frames()
        self._input_seconds += seconds
        missing_count = round(self._input_seconds * self._sample_rate) - self._sample_count
        silent_count = min(missing_count, _MAX_SILENCE_SECONDS * self._sample_rate)
        if silent_count > 0:
            samples = np.zeros((av.AudioLayout(self._layout).nb_channels, silent_count), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, "fltp", self._layout)
            silence.sample_rate = self._sample_rate
            yield from self._add_timestamps([silence])
            self._sample_count += missing_count - silent_count

    def _add_timestamps(self, frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
        for frame in frames:
            frame.time_base, frame.pts = Fraction(1, self._sample_rate), self._sample_count
            self._sample_count += frame.samples
            yield frame


def get_audio_format(frame: av.AudioFrame) -> tuple[Any, ...]:
    return frame.format.name, frame.layout.name, frame.sample_rate
