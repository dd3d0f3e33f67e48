"""Reads a video's audio packets, each with its time on the timeline of the frames."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from data_pipelines.video.timeline import AudioClock, Segment, has_discontinuities

# A broadcast may switch a track's codec, while FFmpeg continues with the first decoder.
_SYNC_WORDS = {
    ("eac3", "ac3"): re.compile(rb"\x0b\x77"),
    ("aac",): re.compile(rb"\xff[\xf0\xf1\xf8\xf9]"),
    ("mp3", "mp2"): re.compile(rb"\xff[\xf2-\xf5\xfa-\xfd]"),
}


class TimedPacket(NamedTuple):
    """A packet with its `time` and `duration` in seconds. `decoder` overrides its track's."""

    packet: av.Packet
    time: float
    duration: float
    decoder: Any = None

    def decode_frames(self) -> list[Any] | None:
        """Returns the decoded frames, or None if the packet is corrupt."""
        try:
            return self.decoder.decode(self.packet) if self.decoder else self.packet.decode()
        except av.FFmpegError:
            return None


def read_audio_packets(
    source: InputContainer, indices: Sequence[int], segments: Sequence[Segment]
) -> Iterator[TimedPacket]:
    """Yields the packets of the streams at `indices`, on the timeline of the video's `segments`."""
    clocks = {index: AudioClock(segments) for index in indices}
    codecs = {
        track.index: track.codec_context.codec.canonical_name
        for track in source.streams.audio
        if track.index in clocks
    }
    create_decoder = functools.cache(lambda index, codec: av.CodecContext.create(codec, "r"))
    may_change_codec = has_discontinuities(source)
    for packet in source.demux([source.streams[index] for index in indices]) if indices else ():
        if packet.size and packet.time_base:
            index, time_base = packet.stream_index, float(packet.time_base)
            time = packet.pts and packet.pts * time_base
            duration = (packet.duration or 0) * time_base
            time = clocks[index].convert_time(time, duration, packet.pos)
            codec = may_change_codec and _detect_other_codec(packet, codecs[index])
            decoder = create_decoder(index, codec) if codec else None
            yield TimedPacket(packet, time, duration, decoder)


def _detect_other_codec(packet: av.Packet, track_codec: str) -> str | None:
    """Returns the codec of `packet`'s sync word, if `track_codec` has a different sync word."""
    if not any(track_codec in codecs for codecs in _SYNC_WORDS):
        return None
    start = bytes(packet)[:2]
    others = (codecs for codecs in _SYNC_WORDS if track_codec not in codecs)
    return next((codecs[0] for codecs in others if _SYNC_WORDS[codecs].match(start)), None)
