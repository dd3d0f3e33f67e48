"""Tests `reframe`'s options and output files."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from command_server import run_command
from helpers import make_noise_image
from reframing_helpers import HEADER, read_rows, run_reframe, write_conversation
from video_files import (
    FRAME_SIZE,
    MODEL_OPTIONS,
    draw_conversation,
    make_timestamps,
    write_video,
)

from data_pipelines.video import decoding
from point_jax import UserError
from point_jax.reframing import reframe_video

pytestmark = pytest.mark.usefixtures("video_directory")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "101x180"}, "must be even"),
        ({"size": "1080x1920", "aspect": "1:1"}, "give one"),
        ({"crf": 52}, "from 0 to 51"),
        ({"annotate": True, "layout": "split"}, "leave out --layout"),
        ({"trajectory": "t.csv", "overrides": "t.csv"}, "leave out --overrides"),
        ({"overrides": "t.csv", "trajectory_output": "t.csv", "overwrite": True}, "is the input"),
        ({"trajectory_output": "t.csv"}, "exists already"),
    ],
)
def test_invalid_options_are_rejected_before_reading_video(options, message):
    Path("t.csv").write_text("edited")
    with pytest.raises(UserError, match=message):
        reframe_video("missing.mp4", "out.mp4", **options)
    assert Path("t.csv").read_text() == "edited"


def test_lower_crf_writes_larger_file():
    write_video(Path("v.mp4"), lambda _: make_noise_image(180, 320, 0), make_timestamps(0.2))
    Path("t.csv").write_text(f"{HEADER}0,0,0,0,102,180,1")
    byte_counts = []
    for crf in (0, None, 40):
        run_reframe(trajectory="t.csv", crf=crf)
        byte_counts.append(Path("out.mp4").stat().st_size)
    assert byte_counts == sorted(set(byte_counts), reverse=True)


@pytest.mark.parametrize(
    ("source", "target"), [("mov", "mp4"), ("mp4", "mkv"), ("mkv", "mov")], ids=str
)
def test_reframe_keeps_timecode_and_chapters_but_not_location(source, target):
    chapters = [(0, 400, "Intro"), (400, 1000, "Q&A é")]
    with av.open(f"v.{source}", "w") as container:
        stream = container.add_stream("libx264", 25, width=320, height=180)
        stream.metadata["timecode"] = "10:00:05:12"
        container.metadata["location"] = "+48.85+002.35/"
        container.set_chapters(
            [
                {"id": start + 1, "start": start, "end": end, "time_base": Fraction(1, 1000)}
                | {"metadata": {"title": title}}
                for start, end, title in chapters
            ]
        )
        for time in make_timestamps(1):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(draw_conversation(time), "rgb24"))
            )
        container.mux(stream.encode())
    reframe_video(f"v.{source}", f"out.{target}", **MODEL_OPTIONS)
    with av.open(f"out.{target}") as container:
        tags = container.metadata | container.streams.video[0].metadata
        tags = {key.lower(): value for key, value in tags.items()}
        assert (tags["timecode"], tags.get("location")) == ("10:00:05:12", None)
        assert chapters == [
            (
                *(1000 * chapter[key] * chapter["time_base"] for key in ("start", "end")),
                chapter["metadata"]["title"],
            )
            for chapter in container.chapters()
        ]


@pytest.mark.slow
def test_command_logs_progress_and_enlargement_and_writes_trajectory_alone():
    write_conversation(1)
    Path("b.csv").write_text("frame,x,y,width,height,important\n0,40,60,40,50,1\n")
    flags = ("--model=max_scale", "--boxes=b.csv", "--size=270x480")
    process = run_command("reframe", *flags, "--output=out.mp4", "v.mp4")
    for expected in ("Ranking: 0 of 1 s", "Writing: 0 of", "enlarged up to 2.6", "use --overrides"):
        assert expected in process.stderr
    assert next(decoding.read_frames(Path("out.mp4"))).size == (270, 480)
    process = run_command("reframe", *flags, "--trajectory_output=t.csv", "v.mp4")
    assert (process.stdout, read_rows("t.csv")) == ("Wrote t.csv.\n", [[0, 0, 9, 0, 111, 180, 1]])


def test_reframe_preserves_timestamps_of_avi_b_frames_and_concatenated_files():
    write_video(Path("a.avi"), draw_conversation, make_timestamps(2), timescale=25)
    segment = write_video(
        Path("half.ts"), draw_conversation, make_timestamps(1), audio_codec="aac"
    ).read_bytes()
    Path("joined.ts").write_bytes(segment + segment)
    for name in ("a.avi", "joined.ts"):
        reframe_video(name, "out.mp4", overwrite=True, **MODEL_OPTIONS)
        timestamps = [frame.time for frame in decoding.read_frames(Path("out.mp4"))]
        np.testing.assert_allclose(timestamps, make_timestamps(2), atol=1e-3)


@pytest.mark.slow
def test_reframe_annotates_and_does_not_overwrite_files():
    video = write_video(Path("v.mp4"), draw_conversation, make_timestamps(8), audio_codec="aac")
    reframe_video(video, "marked.mp4", annotate=True, **MODEL_OPTIONS)
    annotated_pixels = decoding.read_frame_at(Path("marked.mp4"), 7).pixels
    assert annotated_pixels.shape[1::-1] == FRAME_SIZE
    # The blue face has a pink outline.
    assert annotated_pixels[85, 241, 0] > 200 > annotated_pixels[85, 245, 0]

    Path("link.mp4").symlink_to(video)
    original_content = video.read_bytes(), Path("marked.mp4").read_bytes()
    with pytest.raises(UserError, match="exists already"):
        reframe_video(video, "marked.mp4", **MODEL_OPTIONS)
    process = run_command("reframe", "--output=link.mp4", "--overwrite", video)
    assert (process.returncode, "is the input" in process.stderr) == (1, True)
    assert original_content == (video.read_bytes(), Path("marked.mp4").read_bytes())
