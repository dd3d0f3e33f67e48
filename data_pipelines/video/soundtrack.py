"""Reads a video's default audio track as mono samples, on the timeline of its frames."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from jaxtyping import Float

from data_pipelines.errors import PhotoError
from data_pipelines.video import decoding
from data_pipelines.video.audio_packets import read_audio_packets
from data_pipelines.video.resampling import TrackResampler

Samples = Float[np.ndarray, " samples"]


def has_audio(video: Path) -> bool:
    """Returns whether `video` can be opened, and has an audio track with a known codec."""
    with contextlib.suppress(PhotoError), decoding.open_video(video) as container:
        return _select_audio_stream(container) is not None
    return False


class SoundtrackReader:
    """Reads ranges of samples in ascending order, and retains only those of the last range."""

    def __init__(self, video: Path, sample_rate: int) -> None:
        self._chunks = _iter_chunks(video, sample_rate)
        self._buffered: collections.deque[tuple[int, Samples]] = collections.deque()

    def read_samples(self, start: int, count: int) -> Samples:
        """Returns `count` samples from index `start`, from −1 to 1. Missing ones are 0."""
        buffered = self._buffered
        while True:
            while buffered and buffered[0][0] + len(buffered[0][1]) <= start:
                buffered.popleft()
            is_complete = buffered and buffered[-1][0] >= start + count
            if is_complete or (next_chunk := next(self._chunks, None)) is None:
                break
            buffered.append(next_chunk)
        samples = np.zeros(count, np.float32)
        for index, chunk in buffered:
            offset = max(index - start, 0)
            overlap = chunk[max(start - index, 0) : max(start + count - index, 0)]
            samples[offset : offset + len(overlap)] = overlap
        return np.clip(np.nan_to_num(samples), -1, 1)


def _iter_chunks(video: Path, sample_rate: int) -> Iterator[tuple[int, Samples]]:
    """Yields each chunk with the index of its first sample. Index 0 is at the first frame."""
    origin = next(decoding.read_frames(video)).timeline_time
    resampler = TrackResampler("mono", sample_rate)
    # Corruption only ends the audio. The video's decoder reports it.
    with decoding.open_video(video) as container, contextlib.suppress(av.FFmpegError):
        stream = _select_audio_stream(container)
        indices = [stream.index] if stream else []
        for packet in read_audio_packets(container, indices, decoding.read_segments(video)):
            for frame in resampler.resample_packet(packet, packet.time - origin):
                yield frame.pts or 0, frame.to_ndarray()[0]


def _select_audio_stream(container: InputContainer) -> av.AudioStream | None:
    streams = (stream for stream in container.streams.audio if stream.codec_context)
    default_flag = av.stream.Disposition.default
    return max(streams, key=lambda stream: bool(stream.disposition & default_flag), default=None)
