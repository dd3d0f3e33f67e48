"""Runs every example of docs/extending.md and docs/architecture.md verbatim."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    TINY_CONFIG_VALUES,
    build_training_model,
    encode_pixels,
    load_jsonl,
    make_noise_image,
    make_random_batch,
    make_tiny_config,
    read_doc_examples,
    write_scenes,
)

import point_jax
from data_pipelines.patches import PatchTransform
from point_jax import UserError
from point_jax.config import overridden, validate_config
from point_jax.config.unused import find_unused_settings
from point_jax.configs import read_config
from point_jax.models.features import Features
from point_jax.models.relation import RelationModule
from point_jax.models.trunks.base import Trunk
from point_jax.models.trunks.resnet import ResNet
from point_jax.runtime import parallel
from point_jax.scoring.evaluator import evaluate
from point_jax.training.losses import compute_per_person_loss
from point_jax.training.run import train
from point_jax.training.step import broadcast_statistics, compute_local_gradients

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[1]
EXAMPLES = read_doc_examples("extending.md")
BOXES = [[2, 3, 20, 40], [25, 5, 40, 30], [44, 10, 60, 47]]


def load_example_config(heading, directory, data, changes):
    (file := directory / "mine.py").write_text(EXAMPLES[heading])
    return file, overridden(read_config(file), {"data.path": str(data)} | changes)


def test_example_config_extends_shipped_config(tmp_path):
    _, config = load_example_config("Starting from a shipped config", tmp_path, "", {})
    assert (config.model.features, config.model.modules) == ("one_pass", 2)


@pytest.mark.parametrize(
    ("features", "trunk"), [("one_pass", "frame_trunk"), ("patches", "scene_trunk")]
)
def test_custom_trunk_applies_weights_freezing_and_trunk_rate(
    features, trunk, small_dataset, tmp_path
):
    kernel = np.random.default_rng(0).normal(0, 0.05, (384, 3, 14, 14)).astype("f")
    state = {"embeddings.patch_embeddings.projection.weight": kernel}
    state["embeddings.patch_embeddings.projection.bias"] = np.ones(384, "f")
    safetensors.numpy.save_file(state, tmp_path / "dino.safetensors")
    changes = TINY_CONFIG_VALUES | {
        "model.frozen_stages": 0,
        "model": {"features": features, "patch_size": 42, "location_widths": (2, 2, 2, 2)},
        "model.weights": str(tmp_path / "dino.safetensors"),
        "train": {"steps": 1, "warmup_steps": 0, "weight_decay": 0.0},
    }
    file, config = load_example_config(
        "A custom pretrained trunk", tmp_path, small_dataset, changes
    )
    train(config, tmp_path / "run")

    params = point_jax.load(tmp_path / "run", config=file).variables["params"]["features"][trunk]
    np.testing.assert_array_equal(params["embedding"]["kernel"], kernel.transpose(2, 3, 1, 0))
    # Adam's first step changes a weight by the learning rate, and this bias is initialized to 0.
    rate = config.train.learning_rate * config.train.trunk_rate
    assert np.abs(params["mix"]["bias"]).max() == pytest.approx(rate, rel=0.01)


def test_train_supports_dropout_sown_loss_and_custom_loss(small_dataset, tmp_path):
    changes = TINY_CONFIG_VALUES | {"train": {"steps": 2, "log_every": 1, "learning_rate": 1e-12}}
    file, config = load_example_config(
        "Dropout and auxiliary losses", tmp_path, small_dataset, changes
    )
    _, hinge_config = load_example_config("A custom loss", tmp_path, small_dataset, changes)
    file.write_text(EXAMPLES["Dropout and auxiliary losses"])

    def get_first_loss(name, loss_function, **fields):
        relation = config.model.own_relation.clone(**fields)
        train(
            overridden(config, {"model.own_relation": relation, "train.own_loss": loss_function}),
            tmp_path / name,
        )
        return load_jsonl(tmp_path / name / "metrics.jsonl")[0]["loss"]

    assert get_first_loss("sown", lambda logits, labels, mask: 0 * logits.sum() + 5) > 5.00001
    hinge_loss = hinge_config.train.own_loss
    batches = []

    def record_hinge_loss(*arrays):
        jax.debug.callback(lambda *arrays: batches.append(jax.device_get(arrays)), *arrays)
        return hinge_loss(*arrays)

    actual = get_first_loss("hinge", record_hinge_loss)
    hinges = [
        max(0, 1 - scores[important] + scores[other])
        for logits, labels, mask in batches[: jax.device_count()]
        for scores, row, valid in zip(np.diff(logits)[..., 0], labels, mask, strict=True)
        for important in np.flatnonzero(row & valid)
        for other in np.flatnonzero(~row & valid)
    ]
    assert 0 < actual - np.mean(hinges) < 0.1  # the difference is the sown loss
    ranker = point_jax.load(tmp_path / "hinge", config=file)
    np.testing.assert_array_equal(
        *(ranker.rank(make_noise_image(48, 64), BOXES).logits for _ in range(2))
    )


class BatchNormRelation(nn.Module):
    gains: list

    @nn.compact
    def __call__(self, people, event, mask, train=False):
        return self.gains[0] * nn.BatchNorm(use_running_average=not train)(people)


class TrunkFeatures(Features):
    vit_trunk: Trunk

    @nn.compact
    def __call__(self, slots, train=False):
        maps = self.run_trunk(self.vit_trunk, slots.people["interior"], slots.person_mask, train)
        return nn.Dense(8)(maps.mean((1, 2))), jax.numpy.zeros((len(slots.image_mask), 8))

    def transform(self, box_kind):
        return PatchTransform(16, box_kind)


def test_custom_modules_support_any_trunk_field_lists_and_batch_norm(small_dataset, tmp_path):
    trunk = ResNet("resnet18", width=4, stages=1, frozen_stages=1)
    custom_modules = {
        "own_features": TrunkFeatures(trunk),
        "own_relation": BatchNormRelation([2.0]),
    }
    config = make_tiny_config(
        {"data.path": str(small_dataset), "model": custom_modules, "train.steps": 2}
    )
    results = train(config, tmp_path)
    assert (
        evaluate(str(small_dataset), model=str(tmp_path), config=config).items() <= results.items()
    )

    model = build_training_model(config)
    assert model.get_parameter_role(("features", "vit_trunk", "stem", "conv", "kernel")) == "frozen"
    variables = point_jax.load(tmp_path, config).variables
    shards = jax.tree.map(lambda x: x[:, None], make_random_batch([0, 2, 3, 4], 4))

    def compute_statistics(batch):
        _, _, stats = compute_local_gradients(model, compute_per_person_loss, variables, batch)
        return broadcast_statistics(stats, batch)

    by_device = jax.pmap(compute_statistics, parallel.AXIS)(shards)
    means = by_device["relation_0"]["BatchNorm_0"]["mean"]
    assert means.any()
    np.testing.assert_array_equal(means, np.tile(means[0], (4, 1)))


def test_trunk_settings_are_unused_for_features_without_trunk(tmp_path):
    heading = "A custom feature extractor or relation module"
    _, config = load_example_config(heading, tmp_path, "", {})
    assert {"model.weights", "train.trunk_rate"} <= find_unused_settings(config).keys()


def test_example_loss_is_hinge_over_valid_pairs():
    namespace = {}
    exec(EXAMPLES["A custom loss"], namespace)
    logits = np.array([[[0, 2.0], [0, 1.5], [0, -3], [0, 9]]], "f")
    labels, mask = np.array([[1, 0, 0, 0]], bool), np.array([[1, 1, 1, 0]], bool)
    assert namespace["pairwise_hinge"](logits, labels, mask) == (0.5, 2)


def test_notebook_example_gradient_matches_finite_difference(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run, "runs/fast")
    Path("photo.jpg").write_bytes(encode_pixels(make_noise_image(300, 300)))
    namespace = {}
    exec(EXAMPLES["Gradients and relation weights in a notebook"], namespace)
    ranker, score, people = namespace["ranker"], namespace["score"], namespace["batch"].people
    ranking = ranker.rank("photo.jpg", namespace["boxes"])
    assert score(namespace["batch"]) == pytest.approx(ranking.logits[0], abs=1e-5)

    gradient = namespace["gradient"].people["interior"]
    step = 0.005 * np.sign(gradient)  # small enough that few argmax positions change
    perturbed = [
        namespace["batch"]._replace(people=people | {"interior": people["interior"] + perturbation})
        for perturbation in (step, -step)
    ]
    change = score(perturbed[0]) - score(perturbed[1])
    np.testing.assert_allclose(change, 2 * (gradient * step).sum(), rtol=0.1)
    assert namespace["weights"].shape == (1, 1, 2, 2, 2)
    np.testing.assert_allclose(
        namespace["weights"][0, -1].mean(axis=0), ranking.relation, atol=1e-5
    )


def test_single_file_plugins_register_trunk_detector_ranker_and_output(tmp_path):
    for package in ("point_jax", "data_pipelines", "configs"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for code in read_doc_examples("architecture.md")["One file each"].split("# point_jax/")[1:]:
        name, _, content = code.partition("\n")
        (tmp_path / "point_jax" / name).write_text(content)
    write_scenes(tmp_path, 3, splits=True)

    def run_cli(*arguments):
        command = [sys.executable, "-m", "point_jax", *arguments]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert process.returncode == 0, process.stderr

    flags = ["--config=demo", "--config.model.trunk=linear", "--config.train.steps=1"]
    run_cli("train", *flags, "--config.data.path=boxes.csv", "--config.data.box_kind=face")
    run_cli(
        "predict", "--model=runs/demo", "--detector=whole_photo", "--output=faces.jsonl", "photos"
    )
    assert [len(line["people"]) for line in load_jsonl(tmp_path / "faces.jsonl")] == [1, 1, 1]
    run_cli("predict", "--model=leftmost", "--boxes=boxes.csv", "--output=o", "--counts=counts.txt")
    people = load_jsonl(tmp_path / "o")[0]["people"]
    assert min(people, key=lambda person: person["box"][0])["rank"] == 1
    assert (tmp_path / "counts.txt").read_text().splitlines()[0] == f"0.jpg {len(people)}"


def test_standalone_relation_example_masks_padding():
    namespace = {}
    with jax.numpy_rank_promotion("allow"):
        exec(EXAMPLES["Using the relation module alone"], namespace)
    assert namespace["related"].shape == namespace["features"].shape
    assert not namespace["related"][~namespace["mask"]].any()


def test_custom_modules_train_and_load_only_with_matching_config(small_dataset, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(EXAMPLES["A custom feature extractor or relation module"])
    config = overridden(read_config(file), {"data.path": str(small_dataset), "train.steps": 60})
    results = train(config, tmp_path / "run")
    assert results["mAP"] >= 80
    # Redefines the classes.
    reloaded_config = overridden(config, {"model": read_config(file).model.to_dict()})
    assert train(reloaded_config, tmp_path / "run") == results

    image_and_boxes = make_noise_image(48, 64), [[2, 3, 20, 40], [25, 5, 40, 30]]
    assert point_jax.load(tmp_path / "run", config=file).rank(*image_and_boxes).relation is None
    with pytest.raises(UserError, match=r"the custom MeanColor.*Contrast.*Pass the config file"):
        point_jax.load(tmp_path / "run")
    (other := tmp_path / "other.py").write_text(file.read_text().replace("width=32", "width=16"))
    with pytest.raises(UserError, match=r"width = 32.*width = 16"):
        point_jax.load(tmp_path / "run", config=other)
    (edited := tmp_path / "edited.py").write_text(file.read_text().replace(".mean(", ".max("))
    with pytest.raises(UserError, match=r"own_features has been edited"):
        point_jax.load(tmp_path / "run", config=edited)
    with pytest.raises(UserError, match=r"own_features has changed"):
        train(overridden(config, {"model": read_config(edited).model.to_dict()}), tmp_path / "run")


def test_load_never_imports_modules_named_in_model_json(finished_run, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    directory = shutil.copytree(finished_run, tmp_path / "run")
    model_info = json.loads((directory / "model.json").read_text())
    model_info["settings"]["architecture"]["own_relation"] = "trap.Module"
    (directory / "model.json").write_text(json.dumps(model_info))
    with pytest.raises(UserError, match="runs no code"):
        point_jax.load(directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", [RelationModule, print])
def test_config_rejects_custom_relation_that_is_not_module_instance(value):
    with pytest.raises(UserError, match="must be a Flax module"):
        validate_config(make_tiny_config({"model.own_relation": value}))
