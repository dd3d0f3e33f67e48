"""Tests `reframe`'s overrides, trajectories and reuse of predictions."""

from pathlib import Path

import numpy as np
import pytest
from reframing_helpers import (
    HEADER,
    assert_same_frames,
    list_changes,
    read_rows,
    run_reframe,
    write_conversation,
)
from video_files import (
    MODEL_OPTIONS,
    draw_conversation,
    draw_frame,
    find_faces,
    make_timestamps,
    write_video,
)

from point_jax import UserError
from point_jax.cli.ranking_flags import RankingFlags
from point_jax.cropping.selection import fit_aspect_ratio
from point_jax.predicting.run import predict
from point_jax.reframing.trajectory import Keyframe, Trajectory

pytestmark = pytest.mark.usefixtures("video_directory")


def test_override_beside_ntsc_cut_keeps_other_cuts_and_round_trips():
    def render_frame(time):
        if time > 7.1:
            return draw_frame(time, {"green": 140}, background=40)
        return draw_conversation(time)

    write_video(Path("v.mp4"), render_frame, np.arange(240) * 1001 / 30_000, timescale=30_000)
    Path("o.csv").write_text("start,end,id\n0,1,2\n7.03,7.107,2\n")
    frames = run_reframe(overrides="o.csv", trajectory_output="t.csv")
    assert [names for _, names in list_changes(frames)] == ["blue", "red", "blue", "green"]
    assert_same_frames(run_reframe(trajectory="t.csv"), frames)


@pytest.mark.parametrize("aspect", [None, "1:1"])
def test_predictions_and_trajectory_reproduce_output_without_model(monkeypatch, aspect):
    def render_frame(time):
        if time >= 3.08:
            return draw_frame(time, {"blue": 250}, background=40)
        return draw_frame(time, {"red": 20 + 80 * time})

    write_video(Path("v.mp4"), render_frame, make_timestamps(4))
    expected = run_reframe(aspect=aspect, trajectory_output="t.csv")
    assert list_changes(expected) == [(0, "red"), (3.08, "blue")]
    assert 3 < len(read_rows("t.csv")) < 25
    predict(["v.mp4"], output="p.jsonl", **MODEL_OPTIONS)
    monkeypatch.delattr(RankingFlags, "build_pipeline")
    Path("v.mp4").rename("renamed.mp4")
    assert_same_frames(run_reframe("renamed.mp4", aspect=aspect, predictions="p.jsonl"), expected)
    assert_same_frames(run_reframe("renamed.mp4", trajectory="t.csv"), expected)


def test_reframe_rejects_incomplete_or_foreign_predictions():
    write_conversation(1)
    predict(["v.mp4"], output="p.jsonl", **MODEL_OPTIONS)
    content = Path("p.jsonl").read_text()
    for edited, message in [
        (content[: len(content) // 2], "only the start"),
        (content.replace('"box": [', '"box": [1, '), "did not write"),
        (content.replace('"time": 0.2', '"time": 0.3'), "not those of"),
        ("image,x,y\n", "line 1"),
    ]:
        Path("p.jsonl").write_text(edited)
        with pytest.raises(UserError, match=message):
            run_reframe(predictions="p.jsonl")
    Path("p.jsonl").write_text(content.rstrip())
    assert len(run_reframe(predictions="p.jsonl")) == 25
    write_conversation(2)
    with pytest.raises(UserError, match="no frames of v"):
        run_reframe(predictions="p.jsonl")


def test_edited_trajectory_is_interpolated_between_cuts():
    write_conversation(3)
    rows = "2;0;209;0;311;180;1\r\n0;0;0;0;102;180;1\r\n1,0;0;25;0;127;180;\r\n"
    Path("t.csv").write_text(HEADER.replace(",", ";") + rows, "utf-8-sig")
    frames = run_reframe(trajectory="t.csv")
    assert list_changes(frames) == [(0, "red"), (2, "blue")]
    lefts = [find_faces(frame.pixels)["red"][0] for frame in frames[:50]]
    np.testing.assert_allclose(lefts, 40 - np.minimum(range(50), 25), atol=1)


@pytest.mark.parametrize("row", ["1.12,1.72,2", "0:01.12,0:01.72,id 2", "1.12,1.72,2.0"])
def test_override_sets_subject_at_exact_times(row):
    write_conversation(3)
    Path("o.csv").write_text(f"start,end,id\n{row}\n")
    changes = list_changes(run_reframe(overrides="o.csv"))
    assert changes == [(0, "red"), (1.12, "blue"), (1.72, "red")]


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("overrides", "start,end,id\n0,1,7", "row 2: id 7 is not in view from 0 to 1 s.* 1"),
        ("overrides", "start,end,id\n0,4,2", "id 2 is not in view from 1 to 4 s"),
        ("overrides", "start,end,id\n0,1,1\n0.5,2,2", "row 3: .* overlap"),
        ("overrides", "start,end,id\n2,1,1", "not after start"),
        ("overrides", "start,end,id\n50,75,1", "after the last ranked frame"),
        ("overrides", "from,to,id\n0,1,1", "needs a header row"),
        ("trajectory", f"{HEADER}0,0,300,0,402,180,1", "row 2: .* 320×180"),
        ("trajectory", f"{HEADER}0,2,0,0,102,180,1", "pane must be"),
        ("trajectory", f"{HEADER}0,0,0,0,9,9,1\n0,0,1,0,9,9,1", "another row"),
        ("trajectory", HEADER, "no row of pane 0"),
    ],
)
def test_invalid_correction_is_rejected(flag, content, message):
    def render_frame(time):
        return draw_frame(time, {"red": 40} | ({"blue": 240} if time < 1 else {}))

    write_video(Path("v.mp4"), render_frame, make_timestamps(4))
    Path("c.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        run_reframe(**{flag: "c.csv"})
    assert not Path("out.mp4").exists()


@pytest.mark.parametrize("ratio", [4 / 5, 1, 2 / 3, 3 / 4])
def test_split_trajectory_recovers_ratio_from_rounded_panes(ratio):
    for height in range(100, 400):
        pane = [Keyframe(0, (0, 0, *fit_aspect_ratio((1920, height), 2 * ratio)), True)]
        assert Trajectory(pane, pane).infer_ratio((1920, 1080)) == ratio
