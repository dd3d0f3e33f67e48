"""Tests video decoding, tracking, motion cues, box files and `predict`."""

import csv
import itertools
from pathlib import Path

import av
import numpy as np
import pytest
from command_server import run_command
from helpers import load_jsonl, make_noise_image
from PIL import Image
from video_files import (
    FRAME_SIZE,
    MODEL_OPTIONS,
    ColorDetector,
    draw_conversation,
    draw_frame,
    find_faces,
    make_timestamps,
    write_video,
)

import point_jax
from data_pipelines.video import decoding
from point_jax import PhotoError, UserError
from point_jax.predicting.run import predict
from point_jax.reframing import reframe_video

pytestmark = pytest.mark.usefixtures("video_directory")


@pytest.fixture(scope="module")
def conversation_video(tmp_path_factory):
    file = tmp_path_factory.mktemp("videos") / "talk.mp4"
    return write_video(file, draw_conversation, make_timestamps(8), audio_codec="aac")


def collect_rankings(video, **options):
    return list(point_jax.load(**MODEL_OPTIONS).rank_video(video, **options))


def get_top_ranked_lefts(rankings):
    return np.array([ranking.boxes[ranking.order[0], 0] for ranking in rankings])


def test_rank_video_ranks_speaker_first_and_ignores_brief_interruptions(conversation_video):
    rankings = collect_rankings(conversation_video)
    assert [ranking.frame for ranking in rankings] == list(range(0, 200, 5))
    np.testing.assert_allclose([ranking.time for ranking in rankings], np.arange(40) / 5)
    assert {tuple(ranking.ids) for ranking in rankings} == {("1", "2")}
    is_blue = get_top_ranked_lefts(rankings) > 160
    assert not is_blue[3:20].any()
    assert is_blue[28:].all()
    assert len(set(get_top_ranked_lefts(collect_rankings(conversation_video, motion=0)) > 160)) == 1
    assert len(collect_rankings(conversation_video, fps=2)) == 16
    assert list(find_faces(np.asarray(rankings[-1].crop("9:16")))) == ["blue"]


def test_rank_video_runs_model_once_per_refresh_interval(conversation_video):
    ranker, scored_names = point_jax.load(**MODEL_OPTIONS), []
    original_scores = ranker.scores
    ranker.scores = lambda record, image: (
        scored_names.append(record.name) or original_scores(record, image)
    )
    rankings = ranker.rank_video(conversation_video, refresh=2)
    next(rankings)
    assert len(scored_names) == 1
    list(rankings)
    assert scored_names == [f"{conversation_video}, frame {frame}" for frame in (0, 50, 100, 150)]


@pytest.mark.parametrize("refresh", [0, 0.5])
def test_rank_video_batches_frames_without_changing_results(conversation_video, refresh):
    ranker, batch_sizes = point_jax.load(**MODEL_OPTIONS), []
    expected = list(ranker.rank_video(conversation_video, refresh=refresh))
    original_rank_each, ranker.batch_size = ranker.rank_each, 12
    ranker.rank_each = lambda records: (
        batch_sizes.append(len(records)) or original_rank_each(records)
    )
    actual = list(ranker.rank_video(conversation_video, refresh=refresh))
    assert batch_sizes == ([12, 2] if refresh else [12, 12, 12, 4])
    assert [(ranking.frame, *ranking.logits) for ranking in actual] == [
        (ranking.frame, *ranking.logits) for ranking in expected
    ]


def test_slow_detector_runs_at_refreshes_and_cuts_and_boxes_follow_between(monkeypatch):
    def render_frame(time):
        if time >= 3:
            return draw_frame(time, {"blue": 100}, background=40)
        return draw_frame(time, {"red": 20 + 30 * time, "green": 250})

    monkeypatch.setattr(ColorDetector, "is_slow", True)
    monkeypatch.setattr(ColorDetector, "call_count", 0)
    write_video(Path("v.mp4"), render_frame, make_timestamps(4))
    predict(["v.mp4"], output="out.jsonl", refresh=2, **MODEL_OPTIONS)
    assert ColorDetector.call_count == 3
    people = [line["people"][0] for line in load_jsonl(Path("out.jsonl"))]
    assert [person["id"] for person in people] == ["1"] * 15 + ["3"] * 5
    expected_lefts = [*(20 + 6 * np.arange(15)), *[100] * 5]
    np.testing.assert_allclose([person["box"][0] for person in people], expected_lefts, atol=3)

    expected = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(expected[: len(expected) // 3])
    predict(["v.mp4"], output="out.jsonl", refresh=2, **MODEL_OPTIONS)
    assert (Path("out.jsonl").read_bytes(), ColorDetector.call_count) == (expected, 3 + 2)


def test_track_ids_persist_across_crossing_occlusion_and_flash_but_not_cut():
    def render_frame(time):
        face_lefts = {"red": 10 + 60 * time, "blue": 270 - 60 * time}
        if time >= 4:
            return draw_frame(time, {} if time >= 5 else {"red": 250, "blue": 30}, background=40)
        if not 1 <= time < 2.2:
            face_lefts["green"] = 140
        return draw_frame(time, face_lefts, background=255 if 0.5 < time < 0.6 else 128)

    video = write_video(Path("v.mp4"), render_frame, make_timestamps(6))
    ids_by_face = {}
    for ranking in collect_rankings(video):
        assert (ranking.shot, ranking.shot_start) == ((1, 4) if ranking.time >= 4 else (0, 0))
        names = find_faces(decoding.read_frame_at(video, ranking.time).pixels)
        for name, track_id in zip(names, ranking.ids, strict=True):
            ids_by_face.setdefault((ranking.shot, name), set()).add(track_id)
    assert sorted(track_id for track_ids in ids_by_face.values() for track_id in track_ids) == list(
        "12345"
    )
    assert len(ranking.boxes) == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("turned.mov", {"rotation": -90}),
        ("upside down é.MP4", {"rotation": 180}),
        ("ten bits.mp4", {"codec": "libx265", "pixel_format": "yuv420p10le", "audio_codec": "aac"}),
        ("odd.mkv", {"pixel_format": "yuv444p", "audio_codec": "pcm_s16le"}),
        ("late.mts", {"start": 3, "audio_codec": "aac"}),
    ],
)
def test_rank_video_and_reframe_support_device_formats(name, options):
    size = (321, 181) if "odd" in name else FRAME_SIZE
    timestamps = np.cumsum([0, *np.random.default_rng(0).choice([0.02, 0.04, 0.12], 40)]).round(2)

    def render_frame(time):
        return draw_frame(time, {"red": 200}, background=150 if time >= 1 else 128, size=size)

    video = write_video(Path(name), render_frame, timestamps, **options)
    rankings = collect_rankings(video)
    assert {ranking.size for ranking in rankings} == {size}
    np.testing.assert_allclose(
        [ranking.time for ranking in rankings],
        timestamps[[ranking.frame for ranking in rankings]],
        atol=1e-3,
    )
    np.testing.assert_allclose(rankings[-1].boxes, [[200, 60, 240, 110]], atol=2)

    reframe_video(name, "tall.mp4", **MODEL_OPTIONS)
    frames = list(decoding.read_frames(Path("tall.mp4")))
    np.testing.assert_allclose([frame.time for frame in frames], timestamps, atol=1e-3)
    assert frames[0].size == (102, 180)
    np.testing.assert_allclose(find_faces(frames[-1].pixels)["red"], [31, 60, 71, 110], atol=2)
    np.testing.assert_allclose(frames[-1].pixels[[20, 85], 50], [[150] * 3, [230, 40, 40]], atol=8)
    with av.open("tall.mp4") as container:
        assert len(container.streams.audio) == ("audio_codec" in options)
        if "audio_codec" in options:
            loud_frames = (
                audio_frame
                for audio_frame in container.decode(audio=0)
                if np.abs(audio_frame.to_ndarray()).max() > 0.1
            )
            assert next(loud_frames).time - frames[0].stored.time == pytest.approx(1, abs=0.03)


def test_shot_detection_ignores_pan_and_passing_object():
    panorama = np.asarray(
        Image.fromarray(make_noise_image(6, 60)).resize((1800, 180), Image.Resampling.BICUBIC)
    )

    def render_frame(time):
        pixels = panorama[:, round(300 * max(time - 1, 0)) :][:, :320].copy()
        pixels[:90, :100] *= not 0.3 < time < 0.7
        return pixels

    assert (
        collect_rankings(write_video(Path("v.mp4"), render_frame, make_timestamps(2)))[-1].shot == 0
    )


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_corrupt_video_is_reported_and_predict_continues(suffix, conversation_video):
    complete_content = write_video(
        Path(f"whole{suffix}"), draw_conversation, make_timestamps(6)
    ).read_bytes()
    playlist = f"ffconcat version 1.0\nfile whole{suffix}\n".encode()
    for name, content in {
        "cut": complete_content[: -len(complete_content) // 4],
        "empty": b"",
        "list": playlist,
    }.items():
        file = Path(f"{name}{suffix}")
        file.write_bytes(content)
        with pytest.raises(PhotoError, match=f"{file} cannot be decoded as a video"):
            collect_rankings(file)
        with pytest.raises(PhotoError, match=str(file)):
            reframe_video(str(file), "out.mp4", **MODEL_OPTIONS)
    assert not list(Path().glob("*out.mp4"))
    for _ in range(2):
        summary = predict(["."], output="out.jsonl", **MODEL_OPTIONS)
        assert summary.failed_count == 3
        assert sum("last" in line for line in load_jsonl(Path("out.jsonl"))) == 1


def test_predict_resumes_truncated_video_output_with_identical_lines(conversation_video):
    def run_predict(**options):
        return predict(
            [str(conversation_video)],
            output="out.jsonl",
            **{"refresh": 1} | options,
            **MODEL_OPTIONS,
        )

    run_predict()
    complete_content = Path("out.jsonl").read_bytes()
    for byte_count in (100, len(complete_content) // 2, len(complete_content) - 5):
        Path("out.jsonl").write_bytes(complete_content[:byte_count])
        ColorDetector.call_count = 0
        assert (
            run_predict().frame_count
            == ColorDetector.call_count
            == 40 - complete_content[:byte_count].count(b"\n")
        )
        assert Path("out.jsonl").read_bytes() == complete_content
    assert (run_predict().resumed_count, run_predict().frame_count) == (1, 0)
    assert run_predict(fps=1).frame_count == len(load_jsonl(Path("out.jsonl"))) == 8


def test_predict_writes_all_outputs_for_mixed_media_and_csv_round_trips(conversation_video):
    Path("all").mkdir()
    Path("all/talk.mp4").symlink_to(conversation_video)
    Image.fromarray(draw_conversation(0)).save("all/still.png")
    assert not predict(
        ["all"], output="out.csv", report="r", crops="c", **MODEL_OPTIONS
    ).failed_count
    assert 3 <= len(list(Path("r/thumbnails").iterdir())) <= 4
    assert [file.name for file in Path("c").glob("[!.]*")] == ["still.png"]

    predict(["all"], output="again.csv", boxes="out.csv", model="max_scale", crops="c")
    with open("out.csv") as expected_file, open("again.csv") as actual_file:
        rows = list(csv.DictReader(expected_file))
        assert list(csv.DictReader(actual_file)) == rows
    assert len(rows) == 2 + 80
    with pytest.raises(UserError, match="without a video"):
        predict(["all/still.png"], output="-", fps=2, **MODEL_OPTIONS)


@pytest.mark.slow
def test_video_boxes_are_read_from_mot_or_csv(conversation_video):
    rows = [
        f"{frame_number},{track_id},{x},60,40,50,1,-1,-1,-1"
        for frame_number in range(1, 151)
        for track_id, x in ((7, 40), (9, 240))
    ]
    Path("gt.txt").write_text("\r\n".join([*rows, "1,3,900,0,9,9,1,-1,-1,-1", ""]))
    process = run_command(
        "predict", "--model=max_scale", "--boxes=gt.txt", "--output=out.jsonl", conversation_video
    )
    assert "Ranked 40 frames of 1 video" in process.stderr
    lines = load_jsonl(Path("out.jsonl"))
    top_ids = [
        "".join(person["id"] for person in line["people"] if person["rank"] == 1) for line in lines
    ]
    assert [name for name, _ in itertools.groupby(top_ids)] == ["7", "9", ""]
    assert top_ids.count("") == 10

    Path("gt.txt").write_text(
        "\n".join(f"{frame_number},1,40,60,40,50" for frame_number in range(5, 201, 5))
    )
    assert [
        len(ranking.boxes) for ranking in collect_rankings(conversation_video, boxes="gt.txt")
    ] == [1] * 40

    Path("gt.txt").write_text("1;1;40,5;60;40;50")
    assert collect_rankings(conversation_video, boxes="gt.txt")[0].boxes.tolist() == [
        [40.5, 60, 80.5, 110]
    ]

    table = "frame;x;y;width;height\n3;40;60;40;50\n33;41;60;40;50\n"
    Path("t.csv").write_text(table)
    assert [
        (ranking.frame, ranking.ids)
        for ranking in collect_rankings(conversation_video, boxes="t.csv")
    ] == [(3, ["1"]), (33, ["1"])]
    for content, message in [
        (f"{table}200;40;60;40;50", "has 200 frames"),
        (f"{table}1.5;40;60;40;50", "row 4"),
        ("clip,frame,x,y,width,height\na,0,1,1,9,9\nb,0,5,5,9,9", "several values"),
        ("0,1,40,60,40,50", "counted from 1"),
        ("1,1,40,60,40,50\n1,1,240,60,40,50", "share an id"),
    ]:
        Path("t.csv").write_text(content)
        with pytest.raises(UserError, match=message):
            collect_rankings(conversation_video, boxes="t.csv")
