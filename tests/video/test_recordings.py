"""Tests real-world recordings: audio format changes, broken timestamps and color tags."""

import contextlib
import itertools
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import Colorspace
from helpers import load_jsonl, make_noise_image
from video_files import draw_frame, make_timestamps, write_video

import point_jax
from data_pipelines.video import decoding
from point_jax import PhotoError, UserError
from point_jax.cli.ranking_flags import RankingFlags
from point_jax.predicting.run import predict
from point_jax.reframing import reframe_video

GREEN = (30, 200, 30)
SAMPLE_RATE, TONE_FREQUENCY_HZ = 48_000, 1000


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("box.txt").write_text("1,1,100,40,50,60,1\n")


def run_reframe(video, output="out.mp4", **flags):
    reframe_video(str(video), output, model="max_scale", boxes="box.txt", overwrite=True, **flags)
    return Path(output)


def write_recording(
    name,
    seconds=2,
    start=1,
    audio=("aac", SAMPLE_RATE, "stereo"),
    audio_seconds=None,
    onset=0,
    chunk_count=1,
):
    """Writes a video that turns bright, and starts a tone, `onset` seconds after `start`."""
    codec, sample_rate, layout = audio
    with av.open(name, "w") as container:
        video = container.add_stream(
            "libx264", 25, {"preset": "ultrafast", "g": "25"}, width=320, height=180
        )
        track = container.add_stream(codec, sample_rate, layout=layout)
        for index in range(round(25 * seconds)):
            is_after_onset = index >= 25 * onset
            pixels = draw_frame(
                0, {"red": 100 + index % 9}, background=200 if is_after_onset else 90
            )
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(25 * start) + index, Fraction(1, 25)
            container.mux(video.encode(frame))
            if index >= 25 * (audio_seconds or seconds):
                continue
            for times in np.split(
                (index * sample_rate // 25 + np.arange(sample_rate // 25)) / sample_rate,
                chunk_count,
            ):
                wave = (
                    np.sin(2 * np.pi * TONE_FREQUENCY_HZ * times, dtype=np.float32)
                    * is_after_onset
                    / 2
                )
                samples = np.tile(wave, (av.AudioLayout(layout).nb_channels, 1))
                chunk = av.AudioFrame.from_ndarray(samples, "fltp", layout)
                chunk.sample_rate, chunk.time_base = sample_rate, Fraction(1, sample_rate)
                chunk.pts = round(sample_rate * (start + times[0]))
                container.mux(track.encode(chunk))
        container.mux([*video.encode(), *track.encode()])
    return Path(name)


def concatenate_files(*parts):
    Path("joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    return Path("joined.ts")


def read_audio(file):
    """Returns the first channel's samples, concatenated and aligned to the first video frame."""
    with av.open(str(file)) as container:
        first_frame_time = next(container.decode(video=0)).time
    with av.open(str(file)) as container:
        frames = list(container.decode(audio=0))
    assert {frame.sample_rate for frame in frames} == {SAMPLE_RATE}
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    delay = round((frames[0].time - first_frame_time) * SAMPLE_RATE)
    return np.pad(samples, (max(delay, 0), 0))[max(-delay, 0) :]


def find_onsets(file):
    """Returns the times in seconds at which the video turns bright, and the tone starts."""
    frames = list(decoding.read_frames(file))
    is_bright = np.array([frame.pixels[90, 5, 0] > 150 for frame in frames], int)
    video_onsets = [frames[index].time for index in np.flatnonzero(np.diff(is_bright) > 0) + 1]
    samples = read_audio(file)
    is_loud = np.abs(samples[: len(samples) // 480 * 480]).reshape(-1, 480).max(axis=1) > 0.1
    return video_onsets, ((np.flatnonzero(np.diff(is_loud.astype(int)) > 0) + 1) / 100).tolist()


def get_duration(file):
    with av.open(str(file)) as container:
        return container.duration / av.time_base


def list_packets(file, kind):
    with av.open(str(file)) as container:
        return [
            (packet.pos, packet.size)
            for packet in container.demux(**{kind: 0})
            if packet.size and packet.pos
        ]


def overwrite_bytes(file, start, replacement):
    content = bytearray(file.read_bytes())
    content[start : start + len(replacement)] = replacement
    file.write_bytes(content)


@contextlib.contextmanager
def open_encoder(name, size, codec="libx264", options=None, **attributes):
    """Yields a function that encodes one frame of a 25 fps video."""
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, options or {}, width=size[0], height=size[1])
        for attribute, value in attributes.items():
            setattr(stream.codec_context, attribute, value)
        yield lambda frame: container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("aac", 48_000, "5.1"), ("aac", 48_000, "stereo")),
        (("aac", 48_000, "stereo"), ("aac", 32_000, "stereo")),
        (("mp2", 48_000, "stereo"), ("mp2", 32_000, "mono")),
        (("aac", 48_000, "stereo"), ("ac3", 48_000, "5.1(side)")),
        (("ac3", 48_000, "stereo"), ("mp2", 48_000, "stereo")),
        (("mp2", 48_000, "stereo"), ("aac", 48_000, "stereo")),
    ],
)
def test_reframe_keeps_audio_whose_format_changes(first, second):
    parts = write_recording("a.ts", audio=first), write_recording("b.ts", start=3, audio=second)
    samples = read_audio(run_reframe(concatenate_files(*parts)))
    assert len(samples) / SAMPLE_RATE == pytest.approx(4, abs=0.1)
    for second_index in (0, 3):
        excerpt = samples[second_index * SAMPLE_RATE :][:SAMPLE_RATE]
        assert np.abs(np.fft.rfft(excerpt, SAMPLE_RATE)).argmax() == pytest.approx(
            TONE_FREQUENCY_HZ, abs=5
        )


def test_reframe_replaces_corrupt_audio_packet_with_silence(capsys):
    video = write_recording("in.mp4", start=0, onset=1.2)
    position, size = list_packets(video, "audio")[20]
    overwrite_bytes(video, position, b"\x11" * size)
    video_onsets, audio_onsets = find_onsets(run_reframe(video))
    assert "1 corrupt audio packets" in capsys.readouterr().err
    assert audio_onsets == pytest.approx(video_onsets, abs=0.03)
    assert video_onsets == pytest.approx([1.2])


@pytest.mark.parametrize("second_start", [1, 7200], ids=["backward", "forward"])
@pytest.mark.parametrize("audio_seconds", [2, 1.2])
def test_concatenated_recordings_share_one_timeline(second_start, audio_seconds):
    first = write_recording("a.ts", audio_seconds=audio_seconds, onset=0.4)
    video = concatenate_files(first, write_recording("b.ts", start=second_start, onset=1))
    output = run_reframe(video)
    video_onsets, audio_onsets = find_onsets(output)
    assert video_onsets == pytest.approx([0.4, 3])
    assert audio_onsets == pytest.approx(video_onsets, abs=0.04)
    assert get_duration(output) == pytest.approx(4, abs=0.1)
    for frame in itertools.islice(decoding.read_frames(video), 0, None, 13):
        np.testing.assert_array_equal(
            decoding.read_frame_at(video, frame.time).pixels, frame.pixels
        )


def test_reframe_keeps_all_frames_across_timestamp_wraparound():
    video = write_recording("in.ts", start=round(2**33 / 90_000) - 1, onset=1.6)
    output = run_reframe(video)
    assert len(list(decoding.read_frames(output))) == 50
    assert find_onsets(output)[1] == pytest.approx([1.6], abs=0.04)


def test_reframe_removes_long_timestamp_gap():
    times = np.concatenate([make_timestamps(0.4), 864_000 + make_timestamps(0.4)])
    video = write_video(Path("in.mkv"), lambda _: draw_frame(0, {"red": 100}), times)
    Path("box.txt").write_text(
        "".join(
            f"{frame_number},1,{100 + frame_number},40,50,60,1\n" for frame_number in range(1, 21)
        )
    )
    intervals = np.diff([frame.time for frame in decoding.read_frames(run_reframe(video))])
    assert len(intervals) == 19
    assert 0.039 < intervals.min() <= intervals.max() < 0.2


def test_reframe_preserves_duration_of_short_audio_frames():
    """Matroska rounds the timestamps of audio frames to milliseconds."""
    audio = ("pcm_s16le", SAMPLE_RATE, "stereo")
    output = run_reframe(write_recording("in.mkv", start=0, audio=audio, onset=1, chunk_count=48))
    assert len(read_audio(output)) / SAMPLE_RATE == pytest.approx(2, abs=0.05)
    assert find_onsets(output)[1] == pytest.approx([1], abs=0.03)


def test_reframe_keeps_complete_frames_of_truncated_recording():
    video = write_video(
        Path("in.ts"), lambda time: make_noise_image(180, 320, round(25 * time)), make_timestamps(1)
    )
    position, size = list_packets(video, "video")[-1]
    video.write_bytes(video.read_bytes()[: position + size // 2])
    assert 22 <= len(list(decoding.read_frames(run_reframe(video)))) <= 24


def test_reframe_preserves_duration_of_long_last_frame():
    with av.open("in.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"bf": "0"}, width=320, height=180)
        frames = (av.VideoFrame.from_ndarray(draw_frame(0, {}), "rgb24") for _ in range(10))
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        packets[-1].duration = round(4 / packets[-1].time_base)
        container.mux(packets)
    assert get_duration(run_reframe("in.mp4")) == pytest.approx(4.36, abs=0.01)


def test_reframe_omits_audio_trimmed_by_edit_list():
    video = write_recording("in.mp4", seconds=3, start=-0.92, onset=2)
    with av.open(str(run_reframe(video, "out.mkv"))) as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) < 2.2 * SAMPLE_RATE
    assert find_onsets(Path("out.mkv"))[1] == pytest.approx([1.08], abs=0.04)


def test_rank_video_rejects_boxes_after_lost_frames():
    video = write_recording("in.mkv", seconds=4, start=0)
    position, _ = list_packets(video, "video")[30]
    overwrite_bytes(video, position - 8, bytes(16))
    assert len(list(decoding.read_frames(video))) < 100
    ranker = point_jax.load("max_scale")
    assert list(ranker.rank_video(video, boxes="box.txt"))
    Path("box.txt").write_text(
        "".join(f"{frame_number},1,100,40,50,60,1\n" for frame_number in range(1, 61))
    )
    with pytest.raises(PhotoError, match="has lost frames"):
        list(ranker.rank_video(video, boxes="box.txt"))


@pytest.mark.parametrize(
    ("size", "matrix"), [((1280, 720), Colorspace.ITU709), ((640, 360), Colorspace.ITU601)]
)
def test_decoder_infers_color_matrix_of_untagged_video_from_size(size, matrix):
    rgb = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), GREEN, np.uint8), "rgb24")
    planes = rgb.reformat(format="yuv420p", dst_colorspace=matrix).to_ndarray()
    with open_encoder("in.mp4", size) as encode:
        encode(av.VideoFrame.from_ndarray(planes, "yuv420p"))
    for file in (Path("in.mp4"), run_reframe("in.mp4")):
        np.testing.assert_allclose(next(decoding.read_frames(file)).pixels[9, 9], GREEN, atol=5)


def test_reframe_deinterlaces_interlaced_video():
    options = {"x264-params": "tff=1", "crf": "10"}
    with open_encoder("in.mkv", (320, 180), options=options) as encode:
        for index in range(6):
            pixels = np.full((180, 320, 3), 60, np.uint8)
            for field in (0, 1):
                pixels[field::2, 80 + 8 * (2 * index + field) :][:, :20] = 255
            encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))
    with av.open("in.mkv") as container:
        interlaced_pixels = next(container.decode(video=0)).to_ndarray(format="rgb24")

    def measure_combing(pixels):
        return np.abs(np.diff(np.int16(pixels[20:-20]), axis=0)).mean()

    frames = list(decoding.read_frames(run_reframe("in.mkv", aspect="16:9")))
    assert len(frames) == 6
    assert (
        max(measure_combing(frame.pixels) for frame in frames)
        < measure_combing(interlaced_pixels) / 4
    )


@pytest.mark.parametrize(("transfer", "white_level"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_is_written_as_hdr_and_tone_mapped_for_models(transfer, white_level):
    """`white_level` is the signal level of reference white in ITU-R BT.2408."""
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "pix_fmt": "yuv420p10le"}
    pixels = np.full((180, 320, 3), round(white_level * 65535), np.uint16)
    options = {"x265-params": "log-level=none"}
    with open_encoder("in.mp4", (320, 180), "libx265", options, **tags) as encode:
        encode(av.VideoFrame.from_ndarray(pixels, "rgb48le"))
    assert next(decoding.read_frames(Path("in.mp4"))).pixels[9, 9] == pytest.approx(
        [225] * 3, abs=6
    )

    with av.open(str(run_reframe("in.mp4"))) as container:
        frame, decoder = next(container.decode(video=0)), container.streams.video[0].codec_context
        assert (decoder.name, {key: getattr(decoder, key) for key in tags}) == ("hevc", tags)
        assert frame.to_ndarray(format="rgb48le")[9, 9] / 65535 == pytest.approx(
            white_level, abs=0.01
        )
    annotated = next(decoding.read_frames(run_reframe("in.mp4", annotate=True)))
    assert annotated.color_space.is_srgb


def test_decoder_applies_container_crop():
    video = write_video(Path("in.mov"), lambda _: draw_frame(0, {"red": 100}), make_timestamps(0.2))
    content = bytearray(video.read_bytes())
    # A clean aperture replaces the start of the sample description's compressor-specific boxes.
    aperture = struct.pack(">I4s8i", 40, b"clap", 280, 1, 150, 1, 0, 1, 0, 1)
    start = content.index(b"avcC") - 4
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        index = content.rindex(name, 0, start) - 4
        content[index : index + 4] = (int.from_bytes(content[index : index + 4]) + 40).to_bytes(4)
    index = content.index(b"stco") + 12
    content[index : index + 4] = (int.from_bytes(content[index : index + 4]) + 40).to_bytes(4)
    uncropped = next(decoding.read_frames(video)).pixels
    video.write_bytes(content[:start] + aperture + content[start:])
    np.testing.assert_array_equal(
        next(decoding.read_frames(video)).pixels, uncropped[15:165, 20:300]
    )


def test_decoder_selects_default_video_stream():
    with av.open("in.mkv", "w") as container:
        streams = [
            container.add_stream("libx264", 25, width=width, height=180) for width in (640, 320)
        ]
        streams[1].disposition = av.stream.Disposition.default
        for stream in streams:
            frame = av.VideoFrame.from_ndarray(draw_frame(0, {}), "rgb24")
            container.mux([*stream.encode(frame), *stream.encode()])
    assert next(decoding.read_frames(Path("in.mkv"))).size == (320, 180)


@pytest.mark.parametrize("margins", [(0, 108), (24, 0)], ids=["pillarbox", "letterbox"])
def test_reframe_excludes_black_bars(margins):
    rows, columns = margins
    gray = np.full((180 - 2 * rows, 320 - 2 * columns, 3), 128, np.uint8)
    pixels = np.pad(gray, ((rows, rows), (columns, columns), (0, 0)))
    output = run_reframe(write_video(Path("in.mp4"), lambda _: pixels, make_timestamps(0.4)))
    frame = next(decoding.read_frames(output))
    assert frame.pixels.min() > 90
    assert frame.size[1] == len(gray)


def test_reframe_keeps_black_background():
    pixels = draw_frame(0, {"red": 100}, background=0)
    output = run_reframe(write_video(Path("in.mp4"), lambda _: pixels, make_timestamps(0.4)))
    assert next(decoding.read_frames(output)).size == (102, 180)


def test_predict_reports_unconvertible_video_and_continues():
    with open_encoder("a.mp4", (320, 180), colorspace=8) as encode:
        encode(av.VideoFrame.from_ndarray(np.full((270, 320), 128, np.uint8), "yuv420p"))
    write_video(Path("b.mp4"), lambda _: draw_frame(0, {}), make_timestamps(0.2))
    Path("boxes.csv").write_text("image,frame,x,y,width,height\na.mp4,0,9,9,9,9\nb.mp4,0,9,9,9,9")
    assert (
        predict(["."], model="max_scale", boxes="boxes.csv", output="out.jsonl").failed_count == 1
    )
    error_line, ranking_line = load_jsonl(Path("out.jsonl"))
    assert "a.mp4 cannot be converted" in error_line["error"]
    assert ranking_line["last"]


def test_decoder_rejects_oversized_frames_from_header(monkeypatch):
    video = write_recording("in.mp4", start=0)
    monkeypatch.setattr(decoding, "MAX_FRAME_PIXELS", 320 * 180 - 1)
    with pytest.raises(PhotoError, match="320×180 pixels; the limit"), decoding.open_video(video):
        pass


def test_reframe_rejects_unwritable_output_before_loading_model(monkeypatch):
    monkeypatch.delattr(RankingFlags, "build_pipeline")
    with open_encoder("in.avi", (20_000, 16), "ffv1") as encode:
        encode(av.VideoFrame.from_ndarray(np.zeros((16, 20_000, 3), np.uint8), "rgb24"))
    with pytest.raises(UserError, match=r"out\.mp4 could not be encoded"):
        run_reframe("in.avi", annotate=True)
    assert not list(Path().glob("*out.mp4*"))
