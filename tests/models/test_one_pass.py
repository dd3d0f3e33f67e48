"""Tests the one-pass features: RoIAlign against torchvision, and the frame transform."""

import jax
import numpy as np
import pytest
from helpers import build_training_model, make_noise_image, make_tiny_config

import point_jax
from data_pipelines.frames import FrameTransform
from point_jax.config import overridden
from point_jax.models.build import initialize_variables
from point_jax.models.features.roi_align import apply_roi_align
from point_jax.rankers.point import PointRanker
from point_jax.scoring.evaluator import evaluate
from point_jax.training.run import train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("bins", "samples"), [(3, 2), (1, 6)])
def test_roi_align_and_gradient_match_torchvision(bins, samples):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    rng = np.random.default_rng(0)
    maps = rng.normal(size=(3, 9, 12, 5)).astype(np.float32)
    boxes = np.sort(rng.uniform(0, [12, 9], (40, 2, 2)), axis=1).reshape(-1, 4).astype(np.float32)
    boxes[:3] = [[0, 0, 12, 9], [0, 0, 0.3, 0.3], [11.6, 8.7, 12, 9]]
    index = rng.integers(3, size=40)

    torch_maps = torch.tensor(maps, requires_grad=True)
    rois = torch.tensor(np.column_stack([index, boxes]), dtype=torch.float32)
    expected = torchvision.ops.roi_align(
        torch_maps.permute(0, 3, 1, 2), rois, bins, 1, samples, True
    )
    expected.backward(expected)
    roi_arguments = jax.device_put((boxes, index))
    actual, backward = jax.vjp(
        lambda maps: apply_roi_align(maps, *roi_arguments, bins, samples), maps
    )

    np.testing.assert_allclose(actual, expected.detach().permute(0, 2, 3, 1), atol=1e-5)
    np.testing.assert_allclose(backward(actual)[0], torch_maps.grad, atol=1e-4)


@pytest.mark.parametrize(("height", "width"), [(300, 900), (900, 300), (40, 60)])
def test_frame_transform_preserves_box_alignment_and_aspect_ratio(height, width):
    side = min(height, width) // 2
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[4 : 4 + side, 8 : 8 + side] = 255
    box, lefts = np.array([[8.0, 4, 8 + side, 4 + side]]), set()
    for rng in [None, *map(np.random.default_rng, range(8))]:
        image, people = FrameTransform(240, "body")(pixels, box, rng)
        rows, columns = np.nonzero(image["frame"][..., 0] > 127)
        visible_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(people["interior"][0], visible_box, atol=1)
        assert abs(np.ptp(rows) - np.ptp(columns)) <= 1
        assert (people["exterior"] <= np.tile(image["photo"][2:], 2)).all()
        lefts.add(visible_box[0] < image["photo"][2] - visible_box[2])
    assert lefts == {True, False}


def test_one_pass_features_resolve_ten_pixel_face():
    config = make_tiny_config({"model": {"features": "one_pass", "frame_size": 256, "stages": 3}})
    variables = initialize_variables(build_training_model(config), config.model.weights, seed=0)
    ranker = PointRanker.from_config(config, variables, "face")
    boxes = [[35, 35, 45, 45], [211, 211, 221, 221]]
    image = np.full((256, 256, 3), 120, np.uint8)
    baseline_logits = ranker.rank(image, boxes).logits
    image[35:45, 35:45] = make_noise_image(10, 10)
    changed_face_delta, other_face_delta = np.abs(
        ranker.rank(image, boxes).logits - baseline_logits
    )
    assert changed_face_delta > max(1e-3, 2 * other_face_delta)


def test_one_pass_model_trains_evaluates_and_loads(run_config, tmp_path):
    changes = {"model.features": "one_pass", "model.dropout": 0.5, "data.people": 0}
    results = train(overridden(run_config, changes | {"train.steps": 2}), tmp_path)
    assert results["images"] == 5
    assert evaluate(run_config.data.path, model=str(tmp_path)).items() <= results.items()
    boxes = [[2, 3, 20, 40], [25, 5, 40, 30], [44, 10, 60, 47]]
    ranker = point_jax.load(tmp_path)
    logits = ranker.rank(make_noise_image(48, 64), boxes).logits
    assert np.ptp(logits) > 1e-2
    np.testing.assert_allclose(
        ranker.rank(make_noise_image(48, 64), boxes[::-1]).logits[::-1], logits, atol=1e-5
    )
