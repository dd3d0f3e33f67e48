"""Tests training with a frozen transformer trunk, whose features are cached for each image."""

import shutil

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, load_jsonl, make_tiny_config, write_scenes

import point_jax
from point_jax.config import overridden
from point_jax.models.features.tokens import TokenFeatures
from point_jax.rankers.point import PointRanker
from point_jax.scoring.evaluator import evaluate
from point_jax.store.model import read_model
from point_jax.training.run import train

pytestmark = pytest.mark.slow


TOKEN_MODEL_VALUES = {
    "features": "tokens",
    "trunk": "dinov2_small",
    "frame_size": 56,
    "frozen_stages": 1,
}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    write_scenes(tmp_path, 9, splits=True)
    train_values = {"steps": 4, "learning_rate": 0.01, "validate_every": 4}
    return make_tiny_config(
        {"model": TOKEN_MODEL_VALUES, "train": train_values, "data.path": "boxes.csv"}
    )


@pytest.fixture
def encoded_names(monkeypatch):
    """The names of the images that are encoded by the trunk instead of read from the cache."""
    names, prepare = [], PointRanker._prepare_image

    def record_and_prepare(self, record):
        if not self._feature_cache:
            names.append(record.name)
        return prepare(self, record)

    monkeypatch.setattr(PointRanker, "_prepare_image", record_and_prepare)
    return names


def test_feature_cache_encodes_only_new_or_invalidated_images(config, encoded_names, tmp_path):
    def list_encoded_images(run_name, changes=None):
        encoded_names.clear()
        train(overridden(config, changes or {}), tmp_path / run_name)
        return sorted(encoded_names)

    all_names = [f"photos/{n}.jpg" for n in range(9)]
    assert list_encoded_images("first") == all_names
    assert list_encoded_images("faster", {"train.learning_rate": 0.02}) == []

    csv_file = tmp_path / "boxes.csv"
    csv_file.write_text(csv_file.read_text() + "photos/3.jpg,1,1,30,60,0,new,train\n")
    (tmp_path / "photos/6.jpg").write_bytes((tmp_path / "photos/6.jpg").read_bytes() + b" ")
    assert list_encoded_images("edited") == ["photos/3.jpg", "photos/6.jpg"]

    for file in (tmp_path / "caches/point_jax/features").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert list_encoded_images("damaged") == all_names
    assert list_encoded_images("other random weights", {"train.seed": 1}) == all_names


def test_training_on_cached_features_matches_uncached(config, tmp_path, monkeypatch):
    results = train(config, tmp_path / "kept")
    assert evaluate("boxes.csv", model="kept").items() <= results.items()
    monkeypatch.setattr(TokenFeatures, "frozen_as", None)
    train(config, tmp_path / "plain")
    cached, uncached = (read_model(tmp_path / name).arrays for name in ("kept", "plain"))
    assert_trees_close(cached, uncached, 1e-4)


def test_frozen_trunk_run_resumes_bit_exactly_and_can_be_unfrozen(config, tmp_path):
    config = overridden(config, {"train.validate_every": 2})
    train(config, tmp_path / "whole")
    train(overridden(config, {"train.steps": 2}), tmp_path / "parts")
    shutil.rmtree(tmp_path / "caches/point_jax/features")
    train(config, tmp_path / "parts")
    last_lines = [
        load_jsonl(tmp_path / run_name / "metrics.jsonl")[-1] for run_name in ("whole", "parts")
    ]
    assert (last_lines[0]["step"], last_lines[0]["loss"]) == (4, last_lines[1]["loss"])

    unfrozen_values = {"train.init_from": "whole", "model.frozen_stages": 0}
    train(overridden(config, unfrozen_values), tmp_path / "thawed")
    before, after = (
        point_jax.load(run_name).variables["params"] for run_name in ("whole", "thawed")
    )
    trunks = (jax.tree.leaves(params["features"]["token_trunk"]) for params in (before, after))
    changes = [np.abs(new - old).max() for old, new in zip(*trunks, strict=True)]
    assert 0 < max(changes) < 0.5
