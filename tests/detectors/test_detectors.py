"""Tests DETR, YuNet, and the matching of detections to annotated people."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import (
    get_yunet_file,
    load_jsonl,
    make_noise_image,
    make_portrait_image,
    make_tiny_config,
    require_hub_weights,
)
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation

import point_jax
from data_pipelines import images
from data_pipelines.boxes import compute_iou
from point_jax import Record, UserError
from point_jax.detectors import detr, imputation, matching
from point_jax.detectors.base import DETECTORS, Detector
from point_jax.detectors.detr import WEIGHTS, Detr
from point_jax.detectors.factory import DetectorFactory
from point_jax.detectors.yunet import YuNet, estimate_yaw
from point_jax.experiments.comparison import compare_methods
from point_jax.predicting.run import predict
from point_jax.runtime import devices, hub
from point_jax.scoring.evaluator import evaluate

pytestmark = pytest.mark.slow


PORTRAIT_FACE_BOXES = np.array([[435.0, 110, 580, 295], [87, 333, 150, 412]])
# Three people side by side, and a child in front of the first.
BODY_BOXES = np.array(
    [[10.0, 10, 70, 190], [80, 20, 130, 190], [140, 5, 199, 190], [20, 90, 55, 190]]
)
FACE_BOXES = np.array([[30.0, 14, 48, 36], [97, 24, 113, 44], [160, 9, 180, 33], [32, 93, 44, 107]])


@pytest.fixture
def fake_detectors(monkeypatch):
    """Registers fake detectors that return the first three of `FACE_BOXES` or `BODY_BOXES`."""

    class FakeFaceDetector(Detector):
        finds = "face"

        def __call__(self, record):
            confidence, yaw = np.array([0.6, 0.9, 0.7]), np.array([10.0, 20, 30])
            return self.attach_detections(record, FACE_BOXES[:3], confidence, yaw)

    class FakeBodyDetector(Detector):
        finds = "body"

        def __call__(self, record):
            return self.attach_detections(record, BODY_BOXES[:3], np.array([0.8, 0.7, 0.9]))

    original_find = DETECTORS.find_class
    fake_classes = {"heads": FakeFaceDetector, "figures": FakeBodyDetector}
    monkeypatch.setattr(
        DETECTORS, "find_class", lambda name: fake_classes.get(name) or original_find(name)
    )
    return DetectorFactory(["heads", "figures"])


def test_detr_matches_transformers_pipeline():
    name, revision = require_hub_weights(WEIGHTS)
    actual = Detr()(Record(make_portrait_image(), None))
    expected = transformers.pipeline("object-detection", name, revision=revision)(
        make_portrait_image()
    )
    boxes = [
        list(detection["box"].values()) for detection in expected if detection["label"] == "person"
    ]
    assert len(actual.boxes) == len(boxes) == 2
    assert (compute_iou(actual.boxes, np.array(boxes, float)).max(axis=1) > 0.9).all()


def test_detr_batches_mixed_shapes_and_yields_errors():
    require_hub_weights(WEIGHTS)
    image, detector = make_portrait_image(), Detr()
    panorama = ImageOps.expand(image, (0, 0, 900, 0), "grey")
    records = [
        Record(input_image, None)
        for input_image in (image, b"no image", ImageOps.mirror(image), panorama)
    ]
    original, error, mirrored, wide = detector.detect_each(records)
    assert isinstance(error, UserError)
    unmirrored = mirrored.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [900, 0, 900, 0]
    for boxes in (unmirrored, wide.boxes):
        assert (compute_iou(original.boxes, boxes).max(axis=1) > 0.7).all()


@pytest.mark.parametrize("scale", [0.5, 1, 5])
def test_yunet_detects_faces_at_any_resolution(scale):
    image = make_portrait_image().resize((int(900 * scale), int(500 * scale)))
    detections = YuNet(get_yunet_file())(Record(image, None))
    assert len(detections.boxes) == 2
    assert (compute_iou(PORTRAIT_FACE_BOXES * scale, detections.boxes).max(axis=1) > 0.7).all()
    assert (np.abs(detections.yaw) < 25).all()


@pytest.mark.parametrize("roll", [0, 35])
@pytest.mark.parametrize("yaw", [-70, -20, 0, 45])
def test_yaw_estimate_matches_head_rotation(yaw, roll):
    # The axes point right, down and toward the camera. The unit is the interocular distance.
    landmarks = [[-0.5, 0, 0], [0.5, 0, 0], [0, 0.6, 0.5], [-0.4, 1.1, 0], [0.4, 1.1, 0]]
    rotated = Rotation.from_euler("yz", [yaw, roll], degrees=True).apply(landmarks)
    unrolled = Rotation.from_euler("z", -roll, degrees=True).apply(rotated)
    assert np.sign(unrolled[2, 0].round(9)) == np.sign(yaw)  # the nose points toward the yaw
    assert estimate_yaw(30 * rotated[None, :, :2] + 200) == pytest.approx([yaw], abs=1e-6)


def test_detector_drops_duplicate_low_confidence_and_empty_boxes(fake_detectors):
    boxes = np.array([[0, 0, 20, 20], [1, 1, 21, 21], [30, 0, 50, 20], [60, 0, 80, 20]])
    boxes = np.vstack([boxes, [200, 0, 220, 20]])
    confidence = np.array([0.7, 0.8, 0.9, 0.4, 1])
    detections = fake_detectors.get_detector("face").attach_detections(
        Record(make_noise_image(50, 100), None), boxes, confidence
    )
    np.testing.assert_array_equal(detections.boxes, boxes[[2, 1]])


def test_download_error_names_url_and_detector_flag(offline):
    for detector, file in ((YuNet, "face_detection_yunet"), (Detr, "model.safetensors")):
        with pytest.raises(UserError, match=rf"https://huggingface.co/\S+{file}.*--detector=FILE"):
            detector()


def test_detector_rejects_invalid_weights(tmp_path, monkeypatch):
    for name, message in (("a.onnx", "not hold YuNet"), ("a.safetensors", "not hold the weights")):
        with pytest.raises(UserError, match=rf"{name}.*(not exist|not a file)"):
            point_jax.load("max_scale", detector=tmp_path / name).rank(make_noise_image(9, 9))
        (tmp_path / name).write_bytes(b"<html>Sign in</html>")
        with pytest.raises(UserError, match=message):
            point_jax.load("max_scale", detector=tmp_path / name).rank(make_noise_image(9, 9))
    monkeypatch.setattr(hub, "download_file", lambda *_: tmp_path / "a.onnx")
    with pytest.raises(UserError, match="wrong checksum"):
        YuNet()


def test_ranker_rejects_detector_of_other_box_kind(finished_run, fake_detectors):
    with pytest.raises(UserError, match=r"ranks body boxes.*finds face boxes"):
        point_jax.load(finished_run, detector="heads").rank(make_noise_image(200, 200))


def test_matching_assigns_each_face_to_its_body():
    order = np.array([2, 0, 3, 1])
    unmatched_face = [[72.0, 150, 78, 158]]
    faces, bodies = matching.solve_assignment(
        matching.compute_face_body_affinity(
            np.vstack([FACE_BOXES, unmatched_face]), BODY_BOXES[order]
        )
    )
    np.testing.assert_array_equal(faces, [0, 1, 2, 3])
    np.testing.assert_array_equal(order[bodies], faces)


@pytest.mark.parametrize(("kind", "boxes"), [("face", FACE_BOXES + 1), ("body", BODY_BOXES + 1)])
def test_imputation_fills_missing_fields_and_preserves_given_fields(fake_detectors, kind, boxes):
    bare_record = Record(make_noise_image(200, 200), boxes)
    partial_record = dataclasses.replace(bare_record, yaw=np.array([5, np.nan, np.nan, np.nan]))
    fields = ["yaw", "confidence"]
    imputed, preserved = imputation.impute_missing_fields(
        [bare_record, partial_record], fields, kind, fake_detectors, lambda *_: 1
    )
    np.testing.assert_array_equal(imputed.yaw, [10, 20, 30, np.nan])
    np.testing.assert_array_equal(preserved.yaw, partial_record.yaw)
    confidence = [0.6, 0.9, 0.7, 0] if kind == "face" else [0.8, 0.7, 0.9, 0]
    for record in (imputed, preserved):
        np.testing.assert_array_equal(record.confidence, confidence)
        np.testing.assert_array_equal(record.boxes, boxes)


@pytest.fixture
def labels_csv(tmp_path, monkeypatch):
    """Annotations of `FACE_BOXES`. Each person is important in one image of each split."""
    monkeypatch.chdir(tmp_path)
    rows = ["image,x,y,width,height,important,split"]
    for index in range(12):
        Image.fromarray(make_noise_image(200, 200, index)).save(f"{index}.png")
        split = ("train", "val", "test")[index // 4]
        for person_index, (x, y, right, bottom) in enumerate(FACE_BOXES):
            label = int(person_index == index % 4)
            rows.append(f"{index}.png,{x},{y},{right - x},{bottom - y},{label},{split}")
    Path("labels.csv").write_text("\n".join(rows))
    return "labels.csv"


@pytest.mark.parametrize("detector", ["heads", "figures"])
def test_evaluate_counts_undetected_important_person_as_miss(fake_detectors, labels_csv, detector):
    results = evaluate(labels_csv, model="max_scale", detector=[detector])
    assert results["mAP"] == pytest.approx(100 * (1 + 1 / 4 + 1 / 6 + 0) / 4)
    assert results["cmc"][-1] == 75
    predict(["."], model="max_scale", detector=detector, output="out.jsonl")
    assert evaluate(labels_csv, predictions="out.jsonl")["mAP"] == results["mAP"]


def test_predict_decodes_image_once_for_detector_ranker_and_report(
    fake_detectors, labels_csv, finished_run, monkeypatch
):
    decode_calls, original_pixels = [], images._LazyImage.read_pixels
    monkeypatch.setattr(
        images._LazyImage,
        "read_pixels",
        lambda *arguments: decode_calls.append(1) or original_pixels(*arguments),
    )
    predict(["."], model=str(finished_run), detector="figures", output="o", report="report")
    assert len(decode_calls) == len(load_jsonl(Path("o"))) == 12
    assert len(list(Path("report").rglob("*.jpg"))) == 12


def test_predict_resumes_report_without_output_file(fake_detectors, labels_csv):
    options = {"model": "max_scale", "detector": "heads", "report": "report"}
    assert predict(["."], **options).ranked_count == 12
    shutil.rmtree("report")
    assert predict(["."], **options).resumed_count == 12
    assert len(list(Path("report").rglob("*.jpg"))) == 12
    assert predict(["."], **options | {"detector": "figures"}).ranked_count == 12
    assert not list(Path().rglob("*.jsonl"))
    with pytest.raises(UserError, match="--crops=DIR or --output=FILE"):
        predict(["."], model="max_scale")


def test_compare_imputes_missing_fields_from_detectors(fake_detectors, labels_csv):
    page = compare_methods(
        make_tiny_config({"data.path": labels_csv}), Path("out"), detector=["heads", "figures"]
    )
    results = json.loads(Path("out/results.json").read_text())
    assert [name for name in results if "skipped" in results[name]] == ["ramanathan"]
    assert {"max_confidence", "max_pedestrian"} <= results.keys()
    assert "left out" not in page
    assert "attention" in json.loads(Path("out/personrank/fit.json").read_text())["features"]
    reloaded_results = evaluate(labels_csv, model="out/personrank", detector=["heads"])
    assert reloaded_results.items() <= results["personrank"].items()


def test_detr_accelerator_batches_match_single_images(monkeypatch):
    batch_shapes = []

    def load_fake_network(file, modified):
        def detect_brightness(frames):
            """Returns one box for each frame, whose center depends on the frame's first pixel."""
            batch_shapes.append(frames.shape[:2])
            centers = np.asarray(frames)[:, :, 0, 0, :1, None] / 512 + 0.25
            return np.concatenate([centers, centers * 0 + [0.5, 0.2, 0.2, 0.99]], axis=-1)

        return detect_brightness

    monkeypatch.setattr(detr, "_locate_weights", lambda weights: Path(__file__))
    monkeypatch.setattr(detr, "_load_network", load_fake_network)
    monkeypatch.setattr(devices, "choose_batch_size", lambda: 32)
    shapes = [(60, 90, 3)] * 9 + [(90, 60, 3)]
    records = [Record(np.full(shapes[index % 10], index, np.uint8), None) for index in range(130)]
    detector = Detr()
    batched = list(detector.detect_each(records))
    assert batch_shapes == [(4, 16), (4, 16), (4, 4), (4, 1), (4, 1)]
    for record, actual in zip(records[::7], batched[::7], strict=True):
        np.testing.assert_array_equal(actual.boxes, detector(record).boxes)
    assert set(batch_shapes[5:]) == {(4, 1)}


def test_detector_rejects_detection_count_above_limit(fake_detectors):
    corners = 10.0 * np.argwhere(np.ones((40, 30)))
    boxes, confidence = np.hstack([corners, corners + 8]), np.full(1200, 0.9)
    record = Record(np.zeros((300, 400, 3), np.uint8), None)
    detector = fake_detectors.get_detector("face")
    assert len(detector.attach_detections(record, boxes[:1000], confidence[:1000]).boxes) == 1000
    with pytest.raises(UserError, match="more than 1000 people"):
        detector.attach_detections(record, boxes, confidence)
