import itertools
import multiprocessing
import os

import jax
import numpy as np
import pytest
import scipy.special
from helpers import build_training_model, encode_pixels, make_noise_image, make_tiny_config
from PIL import Image
from video_files import ColorDetector, draw_frame

import point_jax
from data_pipelines.inputs import Batch
from point_jax import Record, UserError
from point_jax.config import ModelSettings
from point_jax.detectors.base import DETECTORS
from point_jax.models.build import initialize_variables
from point_jax.rankers.point import PointRanker
from point_jax.rankers.point_settings import choose_chunk

pytestmark = pytest.mark.slow


BOXES = [[2, 3, 20, 40], [25, 5, 40, 30], [44, 10, 60, 47]]


@pytest.fixture(scope="module")
def ranker(finished_run):
    return point_jax.load(finished_run)


def make_crowd_record(person_count, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 70, (person_count, 2))
    pixels = np.asarray(Image.fromarray(make_noise_image(5, 5, seed)).resize((100, 100)))
    return Record(pixels, np.hstack([corners, corners + rng.uniform(3, 30, (person_count, 2))]))


@pytest.mark.parametrize(
    ("features", "chunk", "max_compilations"), [("patches", 32, 12), ("one_pass", 4, 8)]
)
def test_rank_many_matches_unbatched_scores_with_bounded_compilations(
    features, chunk, max_compilations
):
    config = make_tiny_config({"model.modules": 2, "model.features": features, "eval.chunk": chunk})
    model = build_training_model(config)
    variables = jax.device_get(initialize_variables(model, config.model.weights, seed=0))
    rng = np.random.default_rng(0)  # perturbs batch norm, so that folding is not an identity
    variables = jax.tree.map(
        lambda x: x + 0.2 * rng.random(x.shape, "f") * (x.ndim == 1), variables
    )
    ranker = PointRanker.from_config(config, variables, "body")
    counts = [0, 1, 1, 1000, 3, 0, 17, 64, 65, 268, *range(1, 30), 2, 0]
    records = [make_crowd_record(person_count, seed) for seed, person_count in enumerate(counts)]
    compilations = []

    def record_compilation(event, duration, **_):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    rankings = list(ranker.rank_many(records))
    unbatched_rankings = [ranker.rank(record.image, record.boxes) for record in records]
    jax.monitoring.unregister_event_duration_listener(record_compilation)

    assert 0 < len(compilations) <= max_compilations
    assert [len(ranking.scores) for ranking in rankings] == counts
    for packed, single in zip(rankings, unbatched_rankings, strict=True):
        np.testing.assert_allclose(packed.logits, single.logits, atol=1e-5)
    for index in (1, 3, 6):  # the reference is the training path: no packing, padding or folding
        image, people = model.features.transform("body")(records[index].image, records[index].boxes)
        mask = np.ones(counts[index], bool)
        batch = jax.tree.map(lambda x: x[None], Batch(image, people, mask, mask))
        expected = scipy.special.softmax(jax.jit(model.apply)(variables, batch)[0], axis=-1)[:, 1]
        np.testing.assert_allclose(rankings[index].scores, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"features": "tokens", "trunk": "dinov2_small", "frame_size": 448}, 32),
        ({"features": "tokens", "trunk": "dinov2_small", "frame_size": 896}, 4),
        ({"features": "one_pass", "frame_size": 1280}, 8),
        ({"features": "patches"}, 4),
    ],
)
def test_choose_chunk_raises_stored_chunk_to_device_capacity(model, expected):
    architecture = ModelSettings(**make_tiny_config({"model": model}).model)
    assert choose_chunk(architecture, stored_chunk=4, batch_size=32) == expected
    assert choose_chunk(architecture, stored_chunk=4, batch_size=1) == 4


def test_per_image_loss_model_scores_are_softmax_of_logits():
    config = make_tiny_config({"train.loss": "per_image"})
    variables = initialize_variables(build_training_model(config), config.model.weights, seed=0)
    ranker = PointRanker.from_config(config, variables, "body")
    ranking, empty = ranker.rank_many([make_crowd_record(5, seed=0), make_crowd_record(0, seed=0)])
    odds = np.exp(ranking.logits)
    np.testing.assert_allclose(ranking.scores, odds / odds.sum(), atol=1e-6)
    assert empty.scores.shape == (0,)


def test_ranking_orders_by_logits_when_scores_saturate():
    ranking = point_jax.Ranking(np.array(BOXES), np.ones(3), np.array([50.0, 70, 60]))
    assert (ranking.order.tolist(), ranking.ranks.tolist()) == ([1, 2, 0], [3, 1, 2])


def test_rank_returns_same_scores_for_every_image_input_type(ranker, tmp_path):
    pixels = make_noise_image(48, 64)
    file = tmp_path / "photo.png"
    file.write_bytes(encode_pixels(pixels, "PNG"))
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = encode_pixels(np.rot90(pixels), "PNG", exif=exif)
    with_alpha = Image.fromarray(pixels).convert("RGBA")
    expected = ranker.rank(pixels, BOXES).scores
    for image in (
        file,
        str(file),
        file.read_bytes(),
        with_alpha,
        rotated,
        np.asfortranarray(pixels),
    ):
        np.testing.assert_array_equal(ranker.rank(image, BOXES).scores, expected)
    gray = pixels[..., 0]
    np.testing.assert_array_equal(
        ranker.rank(encode_pixels(gray * np.uint16(257), "PNG"), BOXES).scores,
        ranker.rank(np.dstack([gray] * 3), BOXES).scores,
    )


@pytest.mark.parametrize(
    ("image", "boxes", "message"),
    [
        ("missing.jpg", BOXES, r"missing\.jpg does not exist"),
        (b"text", BOXES, "not an image"),
        (encode_pixels(make_noise_image(48, 64))[:-400], BOXES, "truncated"),
        (make_noise_image(48, 64) / 255, BOXES, "RGB uint8"),
        (None, BOXES, "a path"),
        (make_noise_image(48, 64), BOXES[0], r"shape \(4,\)"),
        (make_noise_image(48, 64), [[30, 5, 10, 20]], "box 0.*empty"),
        (make_noise_image(48, 64), [BOXES[0], [0, 0, np.nan, 9]], "box 1.*not finite"),
        (make_noise_image(48, 64), [[70, 5, 80, 20]], "outside the 64×48"),
        (make_noise_image(48, 64), [[0.1, 0.1, 0.5, 0.9]], "fractions"),
        (make_noise_image(48, 64), [BOXES[0]] * 1001, "limit is 1000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rank_rejects_invalid_input_with_specific_message(ranker, image, boxes, message):
    with pytest.raises(UserError, match=message):
        ranker.rank(image, boxes)


def test_rank_many_yields_rankings_before_invalid_image(ranker):
    rankings = ranker.rank_many(
        [make_crowd_record(2, 0), (make_noise_image(48, 64), BOXES), (b"text", BOXES)]
    )
    assert [len(next(rankings).scores) for _ in range(2)] == [2, 3]
    with pytest.raises(UserError):
        next(rankings)


@pytest.mark.parametrize("person_count", [0, 8])
def test_rank_many_is_lazy(ranker, person_count):
    seeds = iter(range(1000))
    rankings = ranker.rank_many(make_crowd_record(person_count, seed) for seed in seeds)
    assert len(list(itertools.islice(rankings, 3))) == 3
    assert next(seeds, 1000) < (60 if person_count else 450)


def test_load_accepts_dtype_only_for_neural_models(finished_run, ranker):
    bfloat16_ranker = point_jax.load(finished_run, dtype="bfloat16")
    float32_scores, bfloat16_scores = (
        loaded_ranker.rank(make_noise_image(48, 64), BOXES).scores
        for loaded_ranker in (ranker, bfloat16_ranker)
    )
    assert 0 < np.abs(float32_scores - bfloat16_scores).max() < 0.02
    # So `predict` cannot mix their outputs.
    assert bfloat16_ranker.fingerprint != ranker.fingerprint
    with pytest.raises(UserError, match="no precision to choose"):
        point_jax.load("max_scale", dtype="bfloat16")
    with pytest.raises(UserError, match="float32"):
        point_jax.load(finished_run, dtype="int8")


def test_rank_many_accepts_images_without_boxes(tmp_path, monkeypatch):
    monkeypatch.setitem(DETECTORS._classes, "by_color", ColorDetector)
    pixels = draw_frame(0, {"red": 40, "blue": 200})
    Image.fromarray(pixels).save(file := tmp_path / "a.png")
    rule = point_jax.load("max_scale", detector="by_color")
    rankings = rule.rank_many([str(file), file, file.read_bytes(), pixels, (file, BOXES)])
    assert [len(ranking.boxes) for ranking in rankings] == [2, 2, 2, 2, 3]
    with pytest.raises(UserError, match="call rank for one"):
        rule.rank_many(str(file))


def test_rank_warns_once_on_wrong_box_kind(finished_run, recwarn):
    ranker = point_jax.load(finished_run)
    faces = [[2, 3, 10, 12], [25, 5, 34, 15], [44, 10, 52, 19]]
    ranker.rank(make_noise_image(48, 64), BOXES)
    assert not [warning for warning in recwarn if "boxes" in str(warning.message)]
    for _ in range(2):
        ranker.rank(make_noise_image(48, 64), faces)
    (warning,) = (warning for warning in recwarn if "boxes" in str(warning.message))
    assert "look like face boxes" in str(warning.message)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_rank_raises_error_after_fork(ranker):
    def rank_in_child():
        with pytest.raises(UserError, match="JAX does not work after a fork"):
            ranker.rank(make_noise_image(48, 64), BOXES)
        os._exit(0)

    ranker.rank(make_noise_image(48, 64), BOXES)
    child = multiprocessing.get_context("fork").Process(target=rank_in_child)
    child.start()
    child.join(timeout=60)
    child.kill()
    assert child.exitcode == 0
