"""Tests the pretrained models that ship with the package."""

import csv
import dataclasses
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    encode_pixels,
    get_yunet_file,
    load_jsonl,
    make_portrait_image,
    make_tiny_config,
    require_hub_weights,
    write_scenes,
)
from PIL import Image

import point_jax
from data_pipelines.boxes import compute_iou, convert_from_box_fractions
from point_jax import UserError
from point_jax.config import overridden
from point_jax.configs import read_config
from point_jax.detectors import detr
from point_jax.detectors.base import Detector
from point_jax.models.build import build_model, get_abstract_variables
from point_jax.models.trunks.vit import Dinov2
from point_jax.predicting.run import predict
from point_jax.rankers.point_settings import SAFE_IN_BFLOAT16_KEY, parse_architecture
from point_jax.runtime import devices
from point_jax.store import shipped
from point_jax.store.loading import get_reading_config
from point_jax.store.model import read_model, write_model
from point_jax.store.runs import read_record
from point_jax.training.run import train
from recipes.shipped import add_face_locator, train_shipped

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[2]
FACES = [[87, 333, 150, 412], [435, 110, 580, 295]]  # in `make_portrait_image()`; main person last
BODIES = [[30, 305, 200, 500], [300, 40, 700, 500]]


@pytest.fixture
def image_path(tmp_path, monkeypatch):
    require_hub_weights(Dinov2().named_weights["dinov2"])
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    make_portrait_image().save("photos/photo.jpg")
    return "photos/photo.jpg"


def test_readme_example_runs_from_wheel_without_pytorch(image_path, tmp_path):
    require_hub_weights(detr.WEIGHTS)
    build_command = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"-d{tmp_path}"]
    subprocess.run(build_command, cwd=ROOT, capture_output=True, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    for name in shipped.NAMES.values():
        assert (
            sum(file.stat().st_size for file in Path("site/point_jax/shipped", name).iterdir())
            < 2e6
        )
    for library in ("torch", "torchvision", "transformers", "timm"):
        Path("site", f"{library}.py").write_text("raise ImportError")

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *arguments]
        process = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        assert process.returncode == 0, process.stderr
        return process

    readme = (ROOT / "README.md").read_text()
    command = re.search(r"^point-jax (predict [^#\n]*)", readme, re.MULTILINE)[1]
    process = run_python("-m", "point_jax", *command.split())
    assert "Ranking with --model=bodies." in process.stderr
    assert '"clarity"' in Path("report/data.js").read_text()
    shutil.copy(image_path, "photo.jpg")
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    code += 'print(point_jax.__file__, ranking.boxes[ranking.order].tolist(), sep="\\n")'
    *_, file, boxes = run_python("-c", code).stdout.splitlines()
    assert Path("tall.png").exists()
    assert Path(file).is_relative_to(tmp_path / "site")
    assert (compute_iou(np.array(json.loads(boxes)), np.array(BODIES[::-1])).diagonal() > 0.7).all()


def test_bodies_locates_faces_and_penalizes_doubtful_detections(image_path):
    ranker = point_jax.load()
    ranking = ranker.rank(image_path, BODIES)
    assert compute_iou(ranking.faces, np.array(FACES)).diagonal().min() > 0.5
    assert ranking.to_dict()["people"][1]["face"] == pytest.approx(ranking.faces[1], abs=1e-3)
    assert ranking.focal_point == pytest.approx((507 / 900, 202 / 500), abs=0.04)
    doubtful = ranker.rank(image_path, np.column_stack([BODIES, [0.9, 0.5]]))
    expected_penalties = [0, ranker.confidence_weight * np.log(0.9 / 0.5)]
    np.testing.assert_allclose(ranking.logits - doubtful.logits, expected_penalties, atol=1e-5)
    assert ranker.confidence_weight > 0


def test_model_without_detector_setting_keeps_full_size_detr(image_path):
    require_hub_weights(detr.WEIGHTS)
    stored = read_model(shipped.get_model_directory("body"))
    del stored.info.settings["architecture"]["detector"]
    write_model(Path("earlier"), stored.info, stored.arrays)
    origins = [
        point_jax.load(model).detectors.get_detector("body").origin
        for model in ("earlier", "bodies")
    ]
    assert origins == [
        "DETR, from a confidence of 0.85",
        "DETR at 512×352, from a confidence of 0.5",
    ]


def test_documented_web_service_answers_concurrent_requests(image_path):
    require_hub_weights(detr.WEIGHTS)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ranking.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "RankingHandler" in block), service := {"__name__": ""})
    image = make_portrait_image()
    mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    uploads = [encode_pixels(np.asarray(item)) for item in (image, mirrored)]

    def post_photo(content):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("POST", "/", content)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with service["ThreadingHTTPServer"](("127.0.0.1", 0), service["RankingHandler"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with ThreadPoolExecutor(3) as pool:
            *responses, (status, failure) = pool.map(post_photo, [*uploads, b"no image"])
        server.shutdown()
    assert [status for status, _ in responses] == [200, 200]
    focal_xs = [900 * result["focal_point"][0] for _, result in responses]
    assert focal_xs == pytest.approx([507, 900 - 507], abs=30)
    assert (status, list(failure)) == (400, ["error"])


def test_face_model_ranks_detected_faces_and_empty_image(image_path):
    ranker = point_jax.load(detector=get_yunet_file())
    ranking = ranker.rank(image_path)
    assert compute_iou(ranking.boxes[ranking.order], np.array(FACES[::-1])).diagonal().min() > 0.7
    empty = ranker.rank(np.zeros((50, 50, 3), np.uint8))
    assert (len(empty.boxes), empty.clarity) == (0, 0)


def test_predict_selects_shipped_model_by_box_kind(image_path, capsys):
    for name, boxes in {
        "faces": FACES,
        "bodies": [[60, 305, 140, 500], [400, 40, 600, 500]],
    }.items():
        rows = [f"{image_path},{x},{y},{right - x},{bottom - y}" for x, y, right, bottom in boxes]
        Path(f"{name}.csv").write_text("\n".join(["image,x,y,width,height", *rows]))
        predict(["photos"], boxes=f"{name}.csv", output=f"{name}.jsonl")
        assert f"Ranking with --model={name}, as {name}.csv" in capsys.readouterr().err
        (line,) = load_jsonl(Path(f"{name}.jsonl"))
        assert [person["rank"] for person in line["people"]] == [2, 1]
        assert line["clarity"] == pytest.approx(
            point_jax.load(name).rank(image_path, boxes).clarity
        )
        assert 0.5 < line["clarity"] < 1


def test_fine_tuning_shipped_model_stores_no_trunk_weights(image_path, tmp_path):
    write_scenes(tmp_path, 3, splits=True)
    train_values = {"init_from": "bodies", "steps": 1, "warmup_steps": 0, "learning_rate": 1e-9}
    config = overridden(read_config("dino"), {"data.path": "boxes.csv", "train": train_values})
    results = train(config, tmp_path / "run")
    assert results["parent"]["mAP"] == pytest.approx(results["mAP"] - results["parent"]["gain"])
    assert read_record(tmp_path / "run").config.train.anchor > 0
    parent, tuned = (
        read_model(directory)
        for directory in (shipped.get_model_directory("body"), tmp_path / "run")
    )
    for model in (parent, tuned):
        module = build_model(parse_architecture(model.info.settings))
        all_names = set(get_abstract_variables(module)["params"]["features"])
        assert all_names - set(model.arrays["params"]["features"]) == {"token_trunk"}
    kernels = (
        model.arrays["params"]["features"]["looks_dense"]["kernel"] for model in (parent, tuned)
    )
    np.testing.assert_allclose(*kernels, atol=1e-6)
    assert parent.info.trained_on.photos < tuned.info.trained_on.photos
    locators = (model.arrays["params"]["features"]["face_locator"] for model in (parent, tuned))
    assert_trees_close(*locators, tolerance=0)


def test_run_resumes_after_upgrade_replaces_shipped_parent(image_path, tmp_path):
    write_scenes(tmp_path, 3, splits=True)
    values = {"data.path": "boxes.csv", "train.init_from": "bodies", "train.steps": 1}
    config = overridden(read_config("dino"), values)
    train(overridden(config, {"train.anchor": 0.0}), tmp_path / "run")
    record = json.loads(Path("run/config.json").read_text())
    del record["train"]["anchor"]  # as in format 3
    record["sources"]["train.init_from"] = "the fingerprint of an earlier bodies"
    Path("run/config.json").write_text(json.dumps(record))
    results = train(overridden(config, {"train.steps": 2}), tmp_path / "run")
    assert results["steps"] == 2
    assert "parent" not in results


@pytest.mark.parametrize("name", shipped.NAMES.values())
def test_shipped_model_uses_same_data_config_as_heuristic_ranker(name):
    assert get_reading_config(name) == get_reading_config("max_scale")


def test_load_error_explains_how_to_download_missing_trunk(offline):
    with pytest.raises(UserError, match=r"hf download facebook/dinov2-small.*HF_HOME"):
        point_jax.load()


def test_train_shipped_fits_clarity_and_face_locator(tmp_path):
    scenes = write_scenes(tmp_path, 8)
    rows = list(csv.reader((tmp_path / "boxes.csv").read_text().splitlines()))
    with (tmp_path / "labels.csv").open("w") as file:
        clarity = ["clarity", *("clear" if row[0] < "photos/5" else "none" for row in rows[1:])]
        csv.writer(file).writerows([*row, value] for row, value in zip(rows, clarity, strict=True))

    class GroundTruthDetector(Detector):
        finds = "face"

        def __call__(self, record):
            boxes = scenes[int(Path(record.name).stem)].boxes
            return self.attach_detections(record, boxes, np.ones(len(boxes)))

    model_values = {
        "features": "tokens",
        "trunk": "dinov2_small",
        "frame_size": 56,
        "frozen_stages": 1,
    }
    config = make_tiny_config({"model": model_values, "train.steps": 2})
    model = train_shipped(config, tmp_path / "labels.csv", GroundTruthDetector(), "face")
    write_model(tmp_path / "model", model.info, model.arrays)
    clarities = [
        ranking.clarity for ranking in point_jax.load(tmp_path / "model").rank_many(scenes)
    ]
    assert np.mean(clarities) == pytest.approx(5 / 8, abs=0.1)
    assert np.mean(clarities[:5]) > np.mean(clarities[5:])

    class UpperRightFaceDetector(GroundTruthDetector):
        def __call__(self, record):
            faces = get_faces(scenes[int(Path(record.name).stem)].boxes)
            return self.attach_detections(record, faces, np.ones(len(faces)))

    def get_faces(bodies):
        return convert_from_box_fractions(np.array([0.5, 0.05, 0.95, 0.55]), bodies)

    model = dataclasses.replace(model, info=dataclasses.replace(model.info, box_kind="body"))
    model = add_face_locator(model, tmp_path / "labels.csv", UpperRightFaceDetector(), 100)
    write_model(tmp_path / "model", model.info, model.arrays)
    ranking = point_jax.load(tmp_path / "model").rank(scenes[0].image, scenes[0].boxes)
    assert compute_iou(ranking.faces, get_faces(scenes[0].boxes)).diagonal().mean() > 0.5


def test_cpu_defaults_to_bfloat16_only_if_supported_and_validated(image_path, monkeypatch):
    def get_dtype_name(model, **options):
        return point_jax.load(model, **options).module.features.dtype.name

    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(devices, "has_cpu_bfloat16", lambda: False)
    float32_scores = point_jax.load("faces").rank(image_path, FACES).scores
    assert get_dtype_name("faces") == "float32"
    monkeypatch.setattr(devices, "has_cpu_bfloat16", lambda: True)
    assert get_dtype_name("faces") == "bfloat16"
    assert (
        0
        < np.abs(point_jax.load("faces").rank(image_path, FACES).scores - float32_scores).max()
        < 0.01
    )
    assert get_dtype_name("faces", dtype="float32") == "float32"

    stored = read_model(shipped.get_model_directory("face"))
    del stored.info.settings[SAFE_IN_BFLOAT16_KEY]
    write_model(Path("unchecked"), stored.info, stored.arrays)
    assert get_dtype_name("unchecked") == "float32"
