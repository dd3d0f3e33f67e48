"""Tests the conversion of official PyTorch checkpoints, and fine-tuning."""

import collections
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from helpers import assert_trees_close, make_noise_image, make_tiny_config
from PIL import Image
from reference import seeded_case

import point_jax
from benchmarks.torch_reference.paper import PaperReferenceModel
from point_jax import UserError
from point_jax.config import overridden
from point_jax.store.runs import read_record
from point_jax.store.torch_import import convert_checkpoint
from point_jax.training.run import train

pytestmark = pytest.mark.slow


REFERENCE_DIRECTORY = Path(seeded_case.__file__).parent


def serialize_legacy_torch(content):
    """Serializes `content` in the format of PyTorch 1.0."""
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


def make_released_inputs(image, faces):
    """Returns the released pipeline's inputs: integer crops with nearest-neighbor resizing."""

    def resize_images(images):
        return np.stack(
            [np.array(image.resize((224, 224), Image.Resampling.NEAREST)) for image in images]
        )

    def normalize_images(images):
        pixels = (resize_images(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return torch.tensor(pixels).permute(0, 3, 1, 2).float()

    exteriors, heat_maps = [], []
    for left, top, right, bottom in faces:
        x, y, w, h = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        region = np.clip([x - 3 * w, y - 2 * h, x + 3 * w, y + 6 * h], 0, image.size * 2)
        exteriors.append(image.crop(region.astype(int).tolist()))
        heat_maps.append(Image.new("L", image.size))
        heat_maps[-1].paste(255, (left, top, right, bottom))
    interiors = [image.crop(face) for face in faces]
    return *map(normalize_images, ([image], interiors, exteriors)), torch.tensor(
        resize_images(heat_maps)
    )[:, None].float()


def test_converted_checkpoint_matches_torch_scores(tmp_path):
    shapes = json.loads((REFERENCE_DIRECTORY / "official_state_dict_shapes.json").read_text())
    state = {
        name: torch.tensor(seeded_case.generate_tensor(name, shape))
        for name, shape in shapes.items()
    }
    wrapped = collections.OrderedDict((f"module.{name}", value) for name, value in state.items())
    (file := tmp_path / "MS_h4_N2.pkl").write_bytes(serialize_legacy_torch(wrapped))

    model = convert_checkpoint(file, "face", tmp_path / "model")

    assert (model.submodules, model.modules) == (4, 2)
    image = Image.fromarray(make_noise_image(30, 40)).resize((401, 301), Image.Resampling.BICUBIC)
    faces = [(20, 30, 61, 81), (200, 100, 231, 143), (350, 220, 397, 299)]
    reference_model = PaperReferenceModel(4, 2).eval()
    reference_model.load_state_dict(state)
    with torch.no_grad():
        (logits,) = reference_model.classify(
            *reference_model.encode_patches(*make_released_inputs(image, faces))
        )
    ranking = point_jax.load(tmp_path / "model").rank(image, faces)
    np.testing.assert_allclose(ranking.logits, logits[:, 1] - logits[:, 0], atol=2e-4)
    np.testing.assert_allclose(ranking.scores, logits.softmax(1)[:, 1], atol=1e-4)
    with pytest.raises(UserError, match="exists already"):
        convert_checkpoint(file, "face", tmp_path / "model")
    shutil.rmtree(tmp_path)


class MaliciousPayload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (serialize_legacy_torch({"w": MaliciousPayload()}), "holds code"),
        (pickle.dumps(MaliciousPayload(), 2), "holds code"),
        (serialize_legacy_torch({"w": torch.zeros(500)})[:-900], "truncated"),
        (b"<html>", "not a PyTorch file"),
        (serialize_legacy_torch([1, 2]), "not a state dict"),
        (serialize_legacy_torch({"fc.weight": torch.zeros(2)}), "no linear_q"),
        (serialize_legacy_torch({"linear_q.0.weight": torch.zeros(1024, 1024)}), "it has no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_convert_rejects_invalid_checkpoint_files(content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "invalid.pkl").write_bytes(content)
    with pytest.raises(UserError, match=rf"invalid\.pkl.*{message}"):
        convert_checkpoint(file, "body", tmp_path / "model")
    assert list(tmp_path.iterdir()) == [file]


def test_init_from_copies_architecture_and_weights(finished_run, run_config, tmp_path):
    source = shutil.copytree(finished_run, tmp_path / "source")
    train_values = {"init_from": str(source), "steps": 1, "learning_rate": 1e-9, "seed": 5}
    config = make_tiny_config(
        {"data.path": run_config.data.path, "model.width": 64, "train": train_values}
    )
    train(config, tmp_path / "tuned")
    assert read_record(tmp_path / "tuned").config.model.width == run_config.model.width
    tuned_variables, source_variables = (
        point_jax.load(tmp_path / name).variables for name in ("tuned", "source")
    )
    assert_trees_close(tuned_variables["params"], jax.device_get(source_variables["params"]), 1e-6)

    with pytest.raises(UserError, match="is the model to start from"):
        train(config, source)
    shutil.rmtree(source)
    # A finished run does not need `init_from`.
    assert train(config, tmp_path / "tuned")["steps"] == 1
    with pytest.raises(UserError, match="is not a model"):
        train(overridden(config, {"train.seed": 6}), tmp_path / "other")
