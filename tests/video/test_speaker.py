"""Tests LR-ASD, its weights and inputs, and the ranking of a video by speech."""

import functools
import io
import json
import pickle
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from helpers import get_shared_file, load_jsonl
from video_files import (
    MODEL_OPTIONS,
    FakeSpeakerDetector,
    draw_frame,
    make_timestamps,
    write_video,
)

import point_jax
from data_pipelines import mfcc
from data_pipelines.utils.hashing import hash_bytes
from data_pipelines.video.soundtrack import SoundtrackReader
from point_jax import UserError
from point_jax.models import lr_asd
from point_jax.models.torch_archive import parse_torch_archive
from point_jax.predicting.run import predict
from point_jax.video import speaker, speaker_weights
from point_jax.video.speech import crop_mouth

pytestmark = pytest.mark.usefixtures("video_directory")

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/lr_asd_outputs.json").read_text())
WEIGHTS = "models/finetuning_TalkSet.model"


def make_reference_inputs():
    rng = np.random.RandomState(0)
    samples = rng.randint(-3000, 3000, 13040)
    return samples, rng.randint(0, 256, (20, 14, 14)).repeat(8, 1).repeat(8, 2).astype(np.uint8)


def write_chewing_video(name="v.mp4", seconds=6, face_lefts=None):
    """Writes a video with audio, in which only red moves their mouth."""
    face_lefts = face_lefts or {"red": 40, "blue": 240}
    return write_video(
        Path(name),
        lambda time: draw_frame(time, face_lefts, "red"),
        make_timestamps(seconds),
        audio_codec="aac",
    )


def list_top_ids(rankings):
    return "".join(ranking.ids[ranking.order[0]] for ranking in rankings)


@pytest.fixture
def weights_server(tmp_path, monkeypatch):
    """Serves a directory whose file `weights` is the pinned one, with an empty cache."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    (tmp_path / "weights").write_bytes(b"pinned")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/weights"
        monkeypatch.setenv(speaker_weights.URL_VARIABLE, url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(speaker_weights, "SHA256", hash_bytes(b"pinned", length=64))
        yield
        server.shutdown()


def test_mfcc_matches_python_speech_features():
    actual = mfcc.compute_mfcc(make_reference_inputs()[0])
    assert list(actual.shape) == REFERENCE["mfcc_shape"]
    np.testing.assert_allclose(actual[0], REFERENCE["mfcc_first_frame"], atol=1e-4)


@pytest.mark.slow
def test_lr_asd_matches_authors_outputs():
    state = parse_torch_archive(get_shared_file(WEIGHTS).read_bytes())
    variables = lr_asd.convert_state_dict(state, jax.eval_shape(lr_asd.initialize_variables))
    samples, patches = make_reference_inputs()
    inputs = (mfcc.compute_mfcc(samples), patches[None], np.ones((1, 20), bool))
    logits = jax.jit(lr_asd.LrAsd().apply)(variables, *inputs)
    np.testing.assert_allclose(logits[0], REFERENCE["logits"], atol=1e-4)


@pytest.mark.slow
def test_lr_asd_ignores_masked_frames_and_other_faces():
    rng = np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: jax.device_put(rng.normal(size=leaf.shape) / np.prod(leaf.shape[:-1]) ** 0.5),
        jax.eval_shape(lr_asd.initialize_variables),
    )
    audio = jax.device_put(rng.normal(size=(60, 13)))
    patches, noise = rng.integers(256, size=(2, 2, 15, 16, 16), dtype=np.uint8)
    mask = np.ones((2, 15), bool)
    mask[0, :3] = mask[0, 12:] = False
    noise[0, 3:12] = patches[0, 3:12]
    apply = jax.jit(functools.partial(lr_asd.LrAsd(context_frames=10).apply, variables, audio))
    expected = apply(patches, mask)[0, 3:12]
    np.testing.assert_allclose(apply(noise, mask)[0, 3:12], expected, atol=1e-6)
    assert np.abs(apply(noise, mask | True)[0, 3:12] - expected).max() > 1e-3


def test_torch_archive_matches_torch_and_runs_no_code():
    base = torch.arange(24.0).reshape(2, 3, 4)
    expected = {"strided": base[1:, :, 1::2].mT, "half": base.half(), "count": torch.tensor(3)}
    torch.save(expected, buffer := io.BytesIO())
    actual = parse_torch_archive(buffer.getvalue())
    for key, tensor in expected.items():
        np.testing.assert_array_equal(actual[key], tensor.numpy())

    class CreatesFile:
        def __reduce__(self):
            return open, ("created", "w")

    with zipfile.ZipFile("code.model", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(CreatesFile()))
    Path("other.model").write_bytes(buffer.getvalue())
    Path("truncated.model").write_bytes(buffer.getvalue()[:200])
    video, ranker = write_chewing_video(seconds=0.4), point_jax.load(**MODEL_OPTIONS)
    for name, message in [
        ("code.model", "code.model .* was not run"),
        ("other.model", "other.model .* it has no "),
        ("truncated.model", "truncated.model .* truncated"),
        ("missing.model", "missing.model, which is not a file"),
    ]:
        with pytest.raises(UserError, match=message):
            list(ranker.rank_video(video, speaker_weights=name))
    assert not Path("created").exists()


@pytest.mark.usefixtures("weights_server")
def test_weights_are_downloaded_verified_and_cached():
    assert speaker_weights.download_weights() == b"pinned"
    Path("weights").write_bytes(b"changed")
    assert speaker_weights.download_weights() == b"pinned"
    (cached_file,) = Path("cache/point_jax/weights").iterdir()
    cached_file.write_bytes(b"corrupt")
    with pytest.raises(UserError, match="wrong checksum"):
        speaker_weights.download_weights()


@pytest.mark.usefixtures("weights_server")
def test_motion_decides_with_one_line_if_download_fails_or_audio_is_missing(capsys):
    Path("weights").unlink()
    speaker.load_default_detector.cache_clear()
    ranker = point_jax.load(**MODEL_OPTIONS)
    for video in (write_chewing_video(seconds=2), "v.mp4"):
        rankings = list(ranker.rank_video(video))
        assert (list_top_ids(rankings[3:]), rankings[-1].speaking) == ("1" * 7, None)
    assert capsys.readouterr().err.count("--speaker_weights") == 1
    silent = write_video(Path("s.mp4"), lambda _: draw_frame(0, {"red": 40}), make_timestamps(1))
    list(ranker.rank_video(silent))
    assert capsys.readouterr().err == "Motion decides who speaks in s.mp4, as it has no audio.\n"


@pytest.mark.parametrize(("name", "start"), [("v.mp4", 0), ("v.mts", 3)])
def test_soundtrack_is_aligned_with_frames(name, start):
    timestamps = make_timestamps(2)
    write_video(Path(name), lambda _: draw_frame(0, {}), timestamps, audio_codec="aac", start=start)
    reader = SoundtrackReader(Path(name), 16_000)
    first, second = (reader.read_samples(index, 40_000) for index in (8000, 17_000))
    loud_times = 0.5 + np.flatnonzero(np.abs(first) > 0.2) / 16_000
    assert loud_times[[0, -1]] == pytest.approx([1, 1.2], abs=0.03)
    np.testing.assert_array_equal(second[:31_000], first[9000:])
    assert not second[20_000:].any()


def test_crop_mouth_matches_authors_geometry():
    gray = np.random.default_rng(0).integers(256, size=(300, 300), dtype=np.uint8)
    # Half the longer side is 80, so the side is 112 and the center is 32 below the box's.
    pixels = np.dstack([gray] * 3)
    patch = crop_mouth(pixels, np.array([100.0, 50, 200, 210]))
    np.testing.assert_array_equal(patch, gray[106:218, 94:206])
    assert (crop_mouth(pixels, np.array([-80.0, 50, 80, 210]))[:, :56] == 110).all()


def test_speech_outranks_motion_until_nobody_speaks(monkeypatch):
    FakeSpeakerDetector(lambda time: "blue" if time < 3 else None).install(monkeypatch)
    ranker, video = point_jax.load(**MODEL_OPTIONS), write_chewing_video(seconds=8)
    rankings = list(ranker.rank_video(video))
    assert list_top_ids(rankings[:15]) == "2" * 15
    assert list_top_ids(rankings[25:]) == "1" * 15
    np.testing.assert_allclose(rankings[14].speaking, [0.01, 0.99])
    np.testing.assert_allclose(rankings[15].speaking, [0.01, 0.01])
    assert next(ranker.rank_video(video, motion=0)).speaking is None


def test_speaker_detector_skips_single_person(monkeypatch):
    detector = FakeSpeakerDetector(lambda _: "red").install(monkeypatch)
    write_chewing_video(seconds=1, face_lefts={"red": 40})
    predict(["v.mp4"], output="out.jsonl", **MODEL_OPTIONS)
    assert detector.call_count == 0
    assert "speaking" not in load_jsonl(Path("out.jsonl"))[0]["people"][0]


@pytest.mark.parametrize("fps", [0.7, 5, 30])
def test_predict_resumes_speech_with_identical_lines(monkeypatch, fps):
    detector = FakeSpeakerDetector(lambda time: "red" if time % 3 < 1.1 else "blue")
    detector.install(monkeypatch)
    run_predict = functools.partial(predict, ["v.mp4"], output="o.jsonl", fps=fps, **MODEL_OPTIONS)
    write_chewing_video()
    run_predict()
    expected, full_count = Path("o.jsonl").read_bytes(), detector.call_count
    assert all("speaking" in line["people"][0] for line in load_jsonl(Path("o.jsonl")))
    Path("o.jsonl").write_bytes(expected[: 3 * len(expected) // 5])
    run_predict()
    assert Path("o.jsonl").read_bytes() == expected
    assert detector.call_count < 2 * full_count
    detector.fingerprint = "other weights"
    assert run_predict().resumed_count == 0


@pytest.mark.slow
def test_real_conversation_is_ranked_by_its_speaker():
    clip, weights = get_shared_file("data/clips/021.mp4"), get_shared_file(WEIGHTS)
    detector = get_shared_file("models/face_detection_yunet_2023mar.onnx")
    rankings = point_jax.load("max_scale", detector=detector).rank_video(
        clip, fps=2, speaker_weights=weights
    )
    ranking = next(ranking for ranking in rankings if ranking.time > 2.9)
    left, right = ranking.speaking[ranking.boxes[:, 0].argsort()]
    assert left > 0.8 > 0.5 > right
