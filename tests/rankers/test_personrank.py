"""Tests PersonRank's edge weights against their equations, and the fitted methods end to end."""

import dataclasses
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch
import torchvision
from helpers import make_noise_image, make_tiny_config
from test_power_iteration import solve_linear_system

import point_jax
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.datasets.synthetic import generate_scene
from data_pipelines.images.resize import BilinearCropper
from point_jax import Record, UserError
from point_jax.config import PERSONRANK_CUES
from point_jax.detectors.factory import DisabledDetectorFactory
from point_jax.rankers.base import RANKERS
from point_jax.rankers.fitted.dataset import FeatureDataset
from point_jax.rankers.fitted.features import FeatureExtractor
from point_jax.rankers.personrank import edges
from point_jax.rankers.personrank.cues import Cue
from point_jax.rankers.personrank.fusion import fit_fusion
from point_jax.rankers.personrank.iteration import Graph
from point_jax.rankers.personrank.ranker import PersonRank
from point_jax.scoring.evaluator import score_ranker
from point_jax.store.model import ModelInfo, write_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def synthetic_dataset():
    """The first 100 synthetic scenes of each split."""
    dataset = open_dataset("scenes")
    splits = {
        name: dataclasses.replace(
            split,
            source=[split.source[index] for index in range(100)],
            content_digests=split.content_digests[:100],
            labelled_indices=split.labelled_indices[:100],
        )
        for name, split in dataset.splits.items()
    }
    return dataclasses.replace(dataset, splits=splits)


@pytest.fixture(scope="module")
def feature_dataset(synthetic_dataset):
    return FeatureDataset(
        synthetic_dataset, make_tiny_config(), PERSONRANK_CUES, (), DisabledDetectorFactory()
    )


@pytest.fixture(scope="module")
def personrank(feature_dataset):
    return feature_dataset.fit_ranker(PersonRank, make_tiny_config())


def make_random_boxes(person_count, rng):
    corners = rng.uniform(0, 70, (person_count, 2))
    return np.hstack([corners, corners + rng.uniform(3, 30, (person_count, 2))])


def test_edge_weights_match_reference_equations():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(9, 4))
    weights = rng.normal(size=4)
    boxes = make_random_boxes(9, rng)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    for i, j in np.ndindex(9, 9):
        difference = features[j] - features[i]
        assert edges.compute_differences(features, weights)[i, j] == pytest.approx(
            weights @ difference
        )
        assert edges.compute_distances(features, weights)[i, j] == pytest.approx(
            weights @ np.abs(difference)
        )
        direction = difference[:2] * [1, 0.3]
        expected_attention = i != j and np.exp(
            features[i, 2:] @ direction / np.linalg.norm(direction) - 1
        )
        assert edges.compute_attention_messages(features, 0.3)[i, j] == pytest.approx(
            float(expected_attention)
        )
    for i in range(9):
        expected = np.zeros(4)
        for signs in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:
            quadrant_indices = [
                j for j in range(9) if ((centers[j] - centers[i]) * signs > 0).all()
            ]
            expected += (
                features[i] - features[quadrant_indices].max(axis=0) if quadrant_indices else 0
            )
        np.testing.assert_allclose(
            edges.compute_quadrant_contrasts(features, boxes)[i], expected, atol=1e-12
        )


@pytest.mark.parametrize(("yaw", "expected_target"), [(90, 1), (-90, 2), (0, 3), (180, 4)])
def test_attention_edges_follow_yaw_sign_convention(yaw, expected_target):
    right, left, nearer, farther = [80, 0, 90, 40], [10, 0, 20, 40], [45, 0, 55, 90], [45, 0, 55, 9]
    boxes = np.array([[45, 0, 55, 40], right, left, nearer, farther])
    record = Record(make_noise_image(100, 100), boxes, yaw=[yaw, *[np.nan] * 4])
    (image_features,) = FeatureExtractor.from_config(make_tiny_config(), "body")([record])
    messages = edges.compute_attention_messages(image_features.get_cue_features("attention"), 0.25)
    assert messages[0].argmax() == expected_target
    assert not messages[1:].any()


def test_deep_cues_match_torchvision_with_separate_weights(tmp_path):
    settings, networks = {"trunk_width": 64, "patch_size": 32}, {}
    for seed, (cue, name) in enumerate(
        {"appearance": "weights", "action": "action_weights"}.items()
    ):
        torch.manual_seed(seed)
        networks[cue], settings[name] = torchvision.models.resnet18(), str(tmp_path / cue)
        state = {key: value.numpy() for key, value in networks[cue].state_dict().items()}
        safetensors.numpy.save_file(state, settings[name])
    describer = FeatureExtractor.from_config(
        make_tiny_config({"personrank": settings}), "face", PERSONRANK_CUES
    )
    (image_features,) = describer(
        [Record(pixels := make_noise_image(100, 100), np.array([[40, 40, 50, 52]]))]
    )
    for cue, region in {"action": [15.0, 10, 75, 82], "appearance": [30.0, 28, 60, 64]}.items():
        patch = BilinearCropper(pixels)(np.array(region), 32) / 255
        patch = torch.tensor((patch - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
        first_stage = torch.nn.Sequential(*list(networks[cue].children())[:5]).eval()
        expected = first_stage(patch.permute(2, 0, 1)[None]).mean((2, 3)).detach()
        np.testing.assert_allclose(image_features.get_cue_features(cue), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("cues", "min_map", "max_map"),
    [
        (PERSONRANK_CUES, 90, 100),
        (("attention",), 50, 95),
        (("appearance",), 90, 100),
        (("spatial",), 0, 40),  # position and size are uninformative in these scenes
    ],
)
def test_each_cue_reaches_expected_map_on_synthetic_scenes(
    feature_dataset, synthetic_dataset, cues, min_map, max_map
):
    ranker = feature_dataset.fit_ranker(PersonRank, make_tiny_config({"personrank.cues": cues}))
    results = score_ranker(feature_dataset.bind_split(ranker, "test"), synthetic_dataset, "test")
    assert min_map <= results["mAP"] <= max_map


def test_personrank_scores_match_reranked_fusion_of_cues(personrank):
    record, fit = generate_scene("test", 0), personrank.fit_result
    (image_features,), (ranking,) = personrank.extractor([record]), personrank.rank_many([record])
    cue_scores = [
        solve_linear_system(Cue.from_fit_result(fit, cue).build_graph(image_features), 0.85)
        for cue in PERSONRANK_CUES
    ]
    fused = len(image_features) * fit.arrays["q"] @ cue_scores
    np.testing.assert_allclose(ranking.logits, fused, atol=1e-3)
    final_graph = Graph(1 / (1 + np.exp(fused[:, None] - fused[None])))
    np.testing.assert_allclose(ranking.scores, solve_linear_system(final_graph, 0.85), atol=1e-4)
    np.testing.assert_array_equal(np.argsort(-ranking.scores), ranking.order)


def test_personrank_is_permutation_equivariant_and_handles_degenerate_inputs(personrank):
    record = generate_scene("test", 1)
    person_count = len(record.boxes)
    index_sets = [
        np.arange(person_count),
        np.arange(person_count)[::-1],
        np.arange(0),
        np.arange(1),
        np.zeros(2, int),
    ]
    original, reversed_ranking, empty, single, duplicates = personrank.rank_many(
        map(record.select_people, index_sets)
    )
    np.testing.assert_allclose(reversed_ranking.scores[::-1], original.scores, atol=1e-4)
    assert empty.scores.shape == (0,)
    np.testing.assert_allclose([*single.scores, *duplicates.scores], [1, 0.5, 0.5], atol=1e-5)


def test_personrank_omits_attention_without_yaw_and_adds_note(personrank, small_dataset):
    results = score_ranker(personrank, open_dataset(str(small_dataset)), "test")
    assert results["mAP"] >= 80
    assert any("yaw, and does without it" in note for note in results["notes"])


def test_edge_weights_use_bounded_memory_for_1000_people():
    rng = np.random.default_rng(0)
    features, weights = rng.random((1000, 2048), "f"), rng.normal(size=2048)
    tracemalloc.start()
    assert edges.compute_distances(features, weights).shape == (1000, 1000)
    assert (
        edges.compute_quadrant_contrasts(features, make_random_boxes(1000, rng)).shape
        == features.shape
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6  # all pairwise differences would take 8 GB


@pytest.mark.parametrize("method", ["svr_person", "vip", "personrank"])
def test_fitted_model_loads_after_directory_is_moved(feature_dataset, method, tmp_path):
    ranker = feature_dataset.fit_ranker(RANKERS.find_class(method), make_tiny_config())
    settings, arrays = ranker.serialize_model()
    write_model(tmp_path / "a", ModelInfo(method, "body", settings), arrays)
    directory = shutil.move(tmp_path / "a", tmp_path / "b")
    assert {file.name for file in directory.iterdir()} == {"model.json", "model.safetensors"}
    crowd = Record(make_noise_image(100, 100), make_random_boxes(1000, np.random.default_rng(0)))
    records, loaded = [generate_scene("test", 2), crowd], point_jax.load(directory)
    for expected, actual in zip(ranker.rank_many(records), loaded.rank_many(records), strict=True):
        assert np.isfinite(expected.scores).all()
        np.testing.assert_array_equal(expected.scores, actual.scores)
    (directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="corrupt"):
        point_jax.load(directory)


def test_fit_fusion_recovers_generating_weights():
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=(person_count, 3)) for person_count in rng.integers(2, 20, 1500)]
    utilities = (rows @ [2, 0.5, -1] + rng.gumbel(size=len(rows)) for rows in scores)
    important = [utility == utility.max() for utility in utilities]
    np.testing.assert_allclose(
        fit_fusion([cue_scores * [1, 1, -1] for cue_scores in scores], important),
        [2, 0.5, 1],
        atol=0.15,
    )
    assert fit_fusion(scores, important)[2] == 0  # weights are non-negative
