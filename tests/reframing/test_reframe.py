"""Tests `reframe`'s choice of subject, its camera and its layouts."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from reframing_helpers import assert_same_frames, list_changes, read_rows, run_reframe
from video_files import (
    MODEL_OPTIONS,
    FakeSpeakerDetector,
    draw_frame,
    find_faces,
    make_timestamps,
    write_video,
)

from data_pipelines.video import decoding
from point_jax.reframing import reframe_video
from point_jax.reframing.subjects import FrameFaces, select_subjects

pytestmark = pytest.mark.usefixtures("video_directory")


def test_reframe_opens_on_speaker_and_cuts_at_onset_but_not_for_interjection(monkeypatch):
    def get_speaker(time):
        turns = [(1.4, None), (3, "blue"), (3.5, "red"), (5, "blue"), (6.12, None), (9, "red")]
        return next(name for end, name in turns if time < end)

    FakeSpeakerDetector(get_speaker).install(monkeypatch)
    face_lefts = {"red": 40, "blue": 240}
    write_video(
        Path("v.mp4"),
        lambda time: draw_frame(time, face_lefts, "red"),
        make_timestamps(8),
        audio_codec="aac",
    )
    assert list_changes(run_reframe()) == [(0, "blue"), (pytest.approx(6.12, abs=0.1), "red")]


@pytest.mark.parametrize("seed", range(5))
def test_select_subjects_matches_exhaustive_search(seed):
    speakers = [0, *np.random.default_rng(seed).integers(4, size=6)]  # 3 is a pause
    rewards = np.eye(4)[speakers]
    faces = dict.fromkeys("012", np.zeros(4))
    shot = [
        FrameFaces(0.6 * index, 0, faces, faces.keys() & {str(speaker)})
        for index, speaker in enumerate(speakers)
    ]

    def compute_total(path):
        return 0.6 * rewards[range(7), path].sum() - 0.5 * np.count_nonzero(np.diff(path))

    expected = max(map(compute_total, itertools.product(range(3), repeat=7)))
    actual = compute_total([int(key) for key in select_subjects(shot)])
    assert actual == pytest.approx(expected, abs=0.005)


def test_reframe_shows_both_speakers_if_they_fit():
    def render_frame(time):
        return draw_frame(time, {"red": 60, "blue": 160}, "red" if time < 3 else "blue")

    write_video(Path("v.mp4"), render_frame, make_timestamps(7))
    frames = run_reframe(aspect="1:1", trajectory_output="t.csv")
    assert read_rows("t.csv") == [
        [0, 0, pytest.approx(40, abs=2), 0, pytest.approx(220, abs=2), 180, 1]
    ]
    assert list_changes(frames) == [(0, "red blue")]
    assert [names for _, names in list_changes(run_reframe())] == ["red", "blue"]


def test_shared_window_follows_speaker_after_other_person_leaves():
    def render_frame(time):
        face_lefts = {"red": 70 + 70 * np.clip(time - 6, 0, 3)} | ({"blue": 10} if time < 6 else {})
        return draw_frame(time, face_lefts, "blue" if time < 3 else "red")

    write_video(Path("v.mp4"), render_frame, make_timestamps(10))
    assert list_changes(run_reframe(aspect="1:1")) == [(0, "red blue"), (6, "red")]


def test_dark_slide_is_not_cropped_to_its_center():
    slide = np.zeros((180, 320, 3), np.uint8)
    slide[45:135, 85:235] = slide[10:14, 150:170] = 200
    write_video(Path("v.mp4"), lambda _: slide, make_timestamps(2))
    expected = run_reframe(trajectory_output="t.csv")
    assert read_rows("t.csv") == [[0, 0, 0, 0, 320, 180, 1]]
    assert_same_frames(run_reframe(trajectory="t.csv"), expected)


def test_reframe_fits_full_frame_while_nobody_is_in_view():
    def render_frame(time):
        is_empty = 1 <= time < 1.8 or 3 <= time < 5
        pixels = draw_frame(time, {} if is_empty else {"red": 140})
        pixels[:, :12] = pixels[:, -12:] = 255
        return pixels

    write_video(Path("v.mp4"), render_frame, make_timestamps(6))
    frames = run_reframe()
    fitted_times = [frame.time for frame in frames if frame.pixels[90, [1, -2]].min() > 220]
    np.testing.assert_allclose(fitted_times, 3 + make_timestamps(2))
    assert 60 < frames[100].pixels[:55].min() <= frames[100].pixels[:55].max() < 110


def test_split_stacks_main_people_and_round_trips_through_trajectory():
    def render_frame(time):
        if time >= 5:
            return draw_frame(time, {"green": 200}, background=40)
        speaker = "blue" if time < 2.5 else "red"
        return draw_frame(time, {"red": 20, "green": 140, "blue": 260}, speaker)

    write_video(Path("v.mp4"), render_frame, make_timestamps(7))
    frames = run_reframe(layout="split", size=(180, 320), trajectory_output="t.csv")
    for frame in frames[:125]:
        upper, lower = (find_faces(half).keys() - {"green"} for half in np.split(frame.pixels, 2))
        assert (upper, lower) == ({"red"}, {"blue"})
    left, top, right, bottom = find_faces(frames[125].pixels)["green"]
    assert (right - left, bottom - top) == pytest.approx((71, 89), abs=3)
    assert [row[:2] for row in read_rows("t.csv")] == [[0, 0], [0, 1], [5, 0], [5, 1]]
    assert_same_frames(run_reframe(trajectory="t.csv", size="180x320"), frames)


def test_reframe_window_holds_pans_and_cuts_to_follow_speaker():
    def get_red_offset(time):
        return 10 + 50 * np.clip(time - 3, 0, 2) + 2 * np.sin(5 * time)

    def render_frame(time):
        return draw_frame(
            time, {"red": get_red_offset(time) + 30, "blue": 250}, "red" if time < 8 else "blue"
        )

    write_video(Path("v.mp4"), render_frame, make_timestamps(12))
    reframe_video("v.mp4", "tall.mp4", aspect="9:16", **MODEL_OPTIONS)
    detections = [
        (frame.time, find_faces(frame.pixels)) for frame in decoding.read_frames(Path("tall.mp4"))
    ]
    assert [names for names, _ in itertools.groupby(list(faces) for _, faces in detections)] == [
        ["red"],
        ["blue"],
    ]
    assert all(box[2] - box[0] >= 38 for _, faces in detections for box in faces.values())
    window_lefts = np.array(
        [
            round(get_red_offset(time) + 30) - faces["red"][0]
            for time, faces in detections
            if "red" in faces
        ]
    )
    assert np.ptp(window_lefts[:45]) <= 1
    assert np.ptp(window_lefts[160:]) <= 1
    assert window_lefts[-1] - window_lefts[0] > 80
    assert np.abs(np.diff(window_lefts)).max() <= 4
