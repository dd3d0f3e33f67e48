"""Tests that StableHLO and ONNX exports reproduce the ranker's scores, also without JAX."""

import functools
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest
from command_server import run_command
from helpers import build_training_model, make_tiny_config, read_doc_examples
from PIL import Image

import point_jax
from data_pipelines import images
from data_pipelines.boxes import MAX_PEOPLE
from data_pipelines.datasets.synthetic import generate_scene
from point_jax import UserError
from point_jax.exporting import portable
from point_jax.exporting.program import create_program
from point_jax.models.build import get_abstract_variables
from point_jax.rankers.point import PointRanker

pytestmark = pytest.mark.slow


TOKEN_MODEL_SETTINGS = {
    "features": "tokens",
    "trunk": "dinov2_small",
    "trunk_width": 2,
    "frame_size": 56,
}
MODEL_SETTINGS = {
    "patches": {"preprocessing": "released", "event": "link", "pair": "dot_product"},
    "one_pass": {"features": "one_pass"},
    "tokens": TOKEN_MODEL_SETTINGS,
}


@functools.cache
def build_ranker(name):
    config = make_tiny_config(
        {"model": MODEL_SETTINGS[name], "eval.chunk": 1 if name != "patches" else 16}
    )
    rng = np.random.default_rng(0)

    def sample_parameter(path, leaf):
        if path[-1].key in ("var", "scale"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype(leaf.dtype)
        input_scale = 255 if "location_conv1" in str(path) else 1
        stddev = max(leaf.size / leaf.shape[-1], 4) ** -0.5 / input_scale
        return rng.normal(0, stddev / (3 if name == "tokens" else 1), leaf.shape).astype(leaf.dtype)

    variables = jax.tree.map_with_path(
        sample_parameter, get_abstract_variables(build_training_model(config))
    )
    return PointRanker.from_config(config, variables, "body")


@functools.cache
def export_model(name, file_format):
    return portable.SERIALIZERS[file_format](create_program(build_ranker(name)))


@pytest.mark.parametrize("file_format", portable.SERIALIZERS)
@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_export_matches_ranker_scores_for_any_person_count(name, file_format):
    ranker, (content, run_exported) = build_ranker(name), export_model(name, file_format)
    rng = np.random.default_rng(1)
    cases = [(4, (90, 211))]
    if file_format == "onnx":
        onnx.checker.check_model(content, full_check=True)
        cases += [(1, (64, 64)), (MAX_PEOPLE, (300, 170))]
    else:
        assert {"cpu", "cuda", "tpu"} <= set(jax.export.deserialize(bytearray(content)).platforms)
    for person_count, size in cases:
        pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
        corners = rng.integers(0, np.subtract(size, 30), (person_count, 2))
        boxes = np.hstack([corners, corners + rng.integers(3, 60, (person_count, 2))]).astype(float)
        expected = ranker.rank(pixels, boxes)
        actual = run_exported(create_program(ranker).prepare_inputs(pixels, boxes))
        assert person_count == 1 or expected.scores.std() > 1e-3
        np.testing.assert_allclose(actual["scores"], expected.scores, atol=1e-4)


def test_export_writes_nothing_on_score_mismatch_or_existing_output(
    finished_run, tmp_path, monkeypatch
):
    def export_with_score_error(program):
        content, run_exported = portable.serialize_onnx(program)
        return (
            content,
            lambda inputs: run_exported(inputs) | {"scores": run_exported(inputs)["scores"] + 2e-4},
        )

    monkeypatch.setitem(portable.SERIALIZERS, "onnx", export_with_score_error)
    with pytest.raises(UserError, match="Nothing was written"):
        portable.export_portable(str(finished_run), "onnx", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="exists already"):
        portable.export_portable(str(finished_run), "onnx", finished_run / "model.json")


def test_documented_onnx_example_runs_without_jax(finished_run, tmp_path):
    process = run_command("export", f"--model={finished_run}", f"--output={tmp_path}/paper.onnx")
    assert "scores are within" in process.stdout, process.stderr
    rankers = {"paper": point_jax.load(finished_run)} | {
        name: build_ranker(name) for name in MODEL_SETTINGS
    }
    for name in MODEL_SETTINGS:
        (tmp_path / f"{name}.onnx").write_bytes(export_model(name, "onnx")[0])
    scene = generate_scene("val", 3)
    # A smooth image minimizes the difference between Pillow's resampling and the ranker's.
    image = Image.fromarray(images.decode_image(scene)).resize((4, 3)).resize((256, 192))
    image.save(tmp_path / "photo.png")

    program = read_doc_examples("exporting.md")["ONNX"].partition("\nsession =")[0]
    (tmp_path / "program.py").write_text(
        "import sys\nsys.modules.update(jax=None, point_jax=None, onnx=None, cv2=None)\n"
        f"{program}\n"
        f"for name in {list(rankers)}:\n"
        "    session = onnxruntime.InferenceSession(f'{name}.onnx')\n"
        f"    np.save(name, compute_scores(session, 'photo.png', {scene.boxes.tolist()}))\n"
    )
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, check=True)
    for name, ranker in rankers.items():
        expected = ranker.rank(image, scene.boxes).scores
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=0.01)


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_onnx_export_scores_invalid_boxes_zero_without_affecting_others(name):
    ranker, (_, run_exported) = build_ranker(name), export_model(name, "onnx")
    pixels = np.random.default_rng(2).integers(0, 256, (90, 120, 3), np.uint8)
    valid = np.array([[5, 5, 40, 60], [50, 20, 70, 80], [80, 10, 115, 50]], float)
    invalid = [[200, 10, 240, 50], [30, 30, 30, 60], [np.nan, 0, 9, 9]]
    inputs = create_program(ranker).prepare_inputs(pixels, np.vstack([valid, valid]))
    inputs["boxes"][:3] = invalid
    expected = [0, 0, 0, *ranker.rank(pixels, valid).scores]
    np.testing.assert_allclose(run_exported(inputs)["scores"], expected, atol=1e-4)
    inputs["boxes"][3:] = invalid
    assert not run_exported(inputs)["scores"].any()
