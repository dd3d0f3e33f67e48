"""Encodes rendered frames as a video, with the source's timestamps, audio and chapters."""

import contextlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorRange, Colorspace

from data_pipelines.color_tags import BT709, UNSPECIFIED
from data_pipelines.errors import UserError
from data_pipelines.utils import files
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import report_video_progress
from data_pipelines.utils.streams import raise_first_error
from data_pipelines.video import decoding
from data_pipelines.video.frame import Frame, reformat_frame
from point_jax.reframing.audio import AudioPlan, AudioWriter

FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}

_TIME_BASE, _CHAPTER_TIME_BASE = Fraction(1, 90_000), Fraction(1, 1000)
# With B-frames, a video of a variable frame rate would state too short a length.
_H264_OPTIONS = {"preset": "veryfast", "bf": "0"}
_HEVC_OPTIONS = {"preset": "veryfast"}
_DEFAULT_CRF = 20
_MAX_LEAD_SECONDS = 10  # of audio before the first frame


class Renderer(NamedTuple):
    """Renders the output's frames.

    Attributes:
        size: Their width and height, which are even.
        render_frame: Returns a frame's pixels, in `get_pixel_format`'s format or else in sRGB.
            It is called from several threads at once.
        keeps_color_space: Whether the pixels are in the source's color space.
    """

    size: tuple[int, int]
    render_frame: Callable[[Frame], np.ndarray]
    keeps_color_space: bool


class Target(NamedTuple):
    """The `file` to write, its `audio`, and its constant rate factor or None for the default."""

    file: Path
    audio: AudioPlan
    crf: float | None = None


def get_pixel_format(first_frame: Frame) -> str:
    return "rgb48le" if first_frame.color_space.is_hdr else "rgb24"


def check_writable(first_frame: Frame, target: Target, renderer: Renderer) -> None:
    """Encodes and discards `first_frame`, to raise any `UserError` before ranking."""
    with (
        files.reserve_temporary_path(target.file) as path,
        _open_containers(first_frame.video, target.file, path) as containers,
    ):
        _write_streams(*containers, first_frame, [first_frame], renderer, target, audio_end=0)


def write_video(first_frame: Frame, target: Target, renderer: Renderer) -> None:
    """Writes the video that starts with `first_frame` to `target.file`, atomically."""
    video = first_frame.video
    with (
        files.replace_atomically(target.file) as path,
        _open_containers(video, target.file, path) as containers,
    ):
        duration = decoding.read_duration(video)
        frames = report_video_progress("Writing", duration, decoding.read_frames(video))
        _write_streams(*containers, first_frame, frames, renderer, target, audio_end=math.inf)


@contextlib.contextmanager
def _open_containers(
    video: Path, output: Path, temporary_path: Path
) -> Iterator[tuple[InputContainer, OutputContainer]]:
    """Opens `video` for reading, and `temporary_path` for writing in the format of `output`."""
    file_format = FORMATS[output.suffix.lower()]
    options = {} if file_format == "matroska" else {"movflags": "faststart"}
    try:
        with (
            decoding.open_video(video) as source,
            av.open(
                str(temporary_path.absolute()), "w", file_format, container_options=options
            ) as container,
        ):
            yield source, container
    except av.FFmpegError as error:
        raise UserError(f"{output} could not be encoded from {video}: {error.strerror}.") from None


def _write_streams(
    source: InputContainer,
    output: OutputContainer,
    first_frame: Frame,
    frames: Iterable[Frame],
    renderer: Renderer,
    target: Target,
    audio_end: float,
) -> None:
    rate = decoding.select_video_stream(source, first_frame.video).guessed_rate or 25
    crf = _DEFAULT_CRF if target.crf is None else target.crf
    stream = _add_video_stream(output, first_frame, renderer, rate, crf)
    encoder = stream.codec_context
    pixel_format = get_pixel_format(first_frame) if renderer.keeps_color_space else "rgb24"
    # The output starts with whichever of its streams starts first.
    tracks = (source.streams[index] for index in target.audio.is_copied)
    starts = [
        float(track.start_time * (track.time_base or 0))
        for track in tracks
        if track.start_time is not None
    ]
    delay = max(first_frame.timeline_time - min(starts, default=math.inf), 0)
    delay = delay if delay <= _MAX_LEAD_SECONDS else 0
    origin = first_frame.timeline_time - delay
    audio_writer = AudioWriter(source, output, target.audio, origin)
    _copy_timecode(source, stream)
    _copy_chapters(source, output, origin)

    durations: dict[int | None, int] = {}

    def mux_packets(packets: Iterable[av.Packet]) -> None:
        for packet in packets:
            packet.duration = durations.pop(packet.pts, 0)  # the last sets the video's length
            output.mux(packet)

    conversion = {"format": encoder.pix_fmt, "dst_colorspace": Colorspace(encoder.colorspace)}

    def convert_frame(frame: Frame) -> tuple[Frame, av.VideoFrame]:
        pixels = np.ascontiguousarray(renderer.render_frame(frame))
        rendered = av.VideoFrame.from_ndarray(pixels, pixel_format)
        return frame, reformat_frame(rendered, dst_color_range=ColorRange.MPEG, **conversion)

    for frame, output_frame in raise_first_error(map_in_threads(convert_frame, frames)):
        output_frame.pts = round((frame.time + delay) / _TIME_BASE)
        output_frame.time_base = _TIME_BASE
        durations[output_frame.pts] = min(round(frame.duration / _TIME_BASE), 2**31 - 1)
        mux_packets(stream.encode(output_frame))
        audio_writer.write_until(frame.time + delay)
    mux_packets(stream.encode())
    audio_writer.write_until(audio_end)
    audio_writer.finish_tracks()


def _copy_timecode(source: InputContainer, stream: av.VideoStream) -> None:
    """Copies the first frame's timecode, which formats store on a stream or on the container."""
    owners: list[Any] = [*source.streams.video, source, *source.streams.data]
    for owner in owners:
        for key, value in owner.metadata.items():
            if key.lower() == "timecode":
                stream.metadata["timecode"] = value
                return


def _copy_chapters(source: InputContainer, output: OutputContainer, origin: float) -> None:
    """Copies the chapters' times and titles. `origin` is the source's time of the output's 0."""
    chapters: list[Any] = []
    for chapter in source.chapters():
        time_base = chapter["time_base"] or _CHAPTER_TIME_BASE
        start, end = (
            max(round((timestamp * time_base - origin) / _CHAPTER_TIME_BASE), 0)
            for timestamp in (chapter["start"], chapter["end"])
        )
        title = {key: value for key, value in chapter["metadata"].items() if key.lower() == "title"}
        times = {"start": start, "end": max(start, end), "time_base": _CHAPTER_TIME_BASE}
        chapters.append({"id": len(chapters) + 1, "metadata": title} | times)
    output.set_chapters(chapters)


def _add_video_stream(
    output: OutputContainer, first_frame: Frame, renderer: Renderer, rate: Any, crf: float
) -> av.VideoStream:
    """Adds 10-bit HEVC for HDR, and otherwise 8-bit H.264."""
    is_hdr = renderer.keeps_color_space and first_frame.color_space.is_hdr
    if is_hdr:
        parameters = ["log-level=none", "bframes=0", *_format_hdr_metadata(first_frame.stored)]
        options = _HEVC_OPTIONS | {"crf": str(crf), "x265-params": ":".join(parameters)}
        stream = output.add_stream("libx265", rate, options, time_base=_TIME_BASE)
        if output.format.name != "matroska":
            stream.codec_context.codec_tag = "hvc1"  # which Apple's players need
    else:
        options = _H264_OPTIONS | {"crf": str(crf)}
        stream = output.add_stream("libx264", rate, options, time_base=_TIME_BASE)
    encoder = stream.codec_context
    encoder.width, encoder.height = renderer.size
    encoder.pix_fmt = "yuv420p10le" if is_hdr else "yuv420p"
    encoder.thread_type = "AUTO"
    encoder.colorspace = Colorspace.BT2020 if is_hdr else Colorspace.ITU709
    encoder.color_range = ColorRange.MPEG
    tags = first_frame.color_space if renderer.keeps_color_space else (BT709, BT709)
    encoder.color_primaries, encoder.color_trc = (
        BT709 if tag == UNSPECIFIED else tag for tag in tags
    )
    if is_hdr and first_frame.color_space.primaries == UNSPECIFIED:
        encoder.color_primaries = Colorspace.BT2020
    return stream


def _format_hdr_metadata(frame: av.VideoFrame) -> Iterator[str]:
    """Yields x265's parameters for a frame's mastering display and light levels."""
    if display := frame.side_data.get("MASTERING_DISPLAY_METADATA"):
        *rationals, has_primaries, has_luminance = struct.unpack_from("22i", bytes(display))
        if has_primaries and has_luminance:
            values = np.divide(rationals[::2], rationals[1::2]) * ([50_000] * 8 + [10_000] * 2)
            pattern = "G({2},{3})B({4},{5})R({0},{1})WP({6},{7})L({9},{8})"
            yield f"master-display={pattern.format(*map(round, values))}"
    if levels := frame.side_data.get("CONTENT_LIGHT_LEVEL"):
        yield "max-cll={},{}".format(*struct.unpack_from("2I", bytes(levels)))
