"""Tests the baselines of Table 1: heuristic rules, saliency and regressions."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import make_noise_image, make_tiny_config
from sklearn.svm import NuSVR

import point_jax
from data_pipelines.datasets.opening import open_dataset
from point_jax import Record, UserError
from point_jax.rankers import regression
from point_jax.rankers.fitted.features import FeatureExtractor
from point_jax.rankers.saliency import sum_inside_boxes
from point_jax.scoring.evaluator import score_ranker

PUBLIC_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
BOXES = np.array([[40.0, 20, 60, 36], [0, 0, 30, 40], [70, 30, 80, 50]])


def test_rules_match_hand_computed_scores():
    record = Record(make_noise_image(50, 100), BOXES, confidence=[0.2, 0.1, 0.9])
    expected = {
        "most_center": [-3, -np.hypot(35, 5), -np.hypot(25, 15)],
        "max_scale": [0.064, 0.24, 0.04],
        "max_confidence": [0.2, 0.1, 0.9],
    }
    for name, scores in expected.items():
        np.testing.assert_allclose(next(point_jax.load(name).rank_many([record])).scores, scores)


@pytest.mark.parametrize("confidence", [None, [0.2, np.nan, 0.9], [0.5], "high"])
def test_max_confidence_rejects_missing_or_invalid_confidence(confidence):
    with pytest.raises(UserError, match="confidence"):
        next(
            point_jax.load("max_confidence").rank_many(
                [Record(make_noise_image(50, 100), BOXES, confidence=confidence)]
            )
        )


def test_max_saliency_ranks_pattern_anomaly_first():
    pixels = np.full((128, 128, 3), 60, np.uint8)
    pixels[:, np.arange(128) % 16 < 8] = 200
    pixels[84:100, 20:36] = 255
    boxes = [[80, 80, 104, 104], [16, 80, 40, 104], [16, 16, 40, 40]]
    scores = point_jax.load("max_saliency").rank(pixels, boxes).scores
    assert scores[1] > 3 * max(scores[0], scores[2])


def test_box_saliency_weights_cells_by_covered_area():
    saliency = np.random.default_rng(0).random((4, 4))
    upsampled = np.kron(saliency, np.ones((10, 10))) / 100
    actual = sum_inside_boxes(saliency, np.array([[3, 12, 27, 17]]) / 40)
    np.testing.assert_allclose(actual, upsampled[12:17, 3:27].sum())


@pytest.fixture(scope="module")
def image_features():
    """Features of images in which the important person is the largest, and faces the camera."""
    rng, records = np.random.default_rng(0), []
    for _ in range(60):
        labels, corners = np.arange(5) == rng.integers(5), rng.uniform(0, 60, (5, 2))
        boxes = np.hstack([corners, corners + rng.uniform(5, 15, (5, 1)) + 15 * labels[:, None]])
        records.append(
            Record(make_noise_image(100, 100), boxes, labels=labels, yaw=120.0 * ~labels)
        )
    return list(FeatureExtractor.from_config(make_tiny_config(), "face")(records))


@pytest.mark.parametrize("method", [regression.Vip, regression.SvrPerson])
def test_regression_baselines_learn_and_report_missing_yaw(method, image_features):
    config = make_tiny_config({"personrank.cues": ("spatial", "attention")})
    features_without_yaw = [
        dataclasses.replace(features, measures=features.measures | {"yaw": np.full(5, np.nan)})
        for features in image_features
    ]
    for data in (image_features, features_without_yaw):
        fit = method.fit_weights(data[:30], data[30:40], config.personrank, 0)
        assert any("no yaw" in note for note in fit.notes) == (data is features_without_yaw)
        outputs = method(fit, FeatureExtractor.from_config(config, "face")).score_images(data[40:])
        hits = [
            features.record.labels[scores.argmax()]
            for features, (scores, _) in zip(data[40:], outputs, strict=True)
        ]
        assert np.mean(hits) >= 0.9  # chance accuracy is 0.2


def test_regression_weights_match_linear_svr(image_features):
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(40, 2)), rng.random(40)
    fit = regression._fit_svr(rows, targets, np.ones(2), ["scale", "down"], image_features, [])
    svr = NuSVR(kernel="linear", C=fit.choices["C"] / 40).fit(rows, targets)
    np.testing.assert_allclose(fit.arrays["w"], svr.coef_[0], atol=2e-3)


@pytest.mark.skipif(not PUBLIC_DATA_DIRECTORY.exists(), reason="requires the two public datasets")
@pytest.mark.parametrize(
    ("name", "expected_maps"), [("basketball", (16.0, 7.4)), ("crowd", (28.8, 32.2))]
)
def test_rules_reproduce_known_map_on_public_datasets(name, expected_maps):
    dataset = open_dataset(str(PUBLIC_DATA_DIRECTORY / name))
    for rule, expected_map in zip(("max_scale", "most_center"), expected_maps, strict=True):
        assert score_ranker(point_jax.load(rule), dataset, "test")["mAP"] == pytest.approx(
            expected_map, abs=0.2
        )
