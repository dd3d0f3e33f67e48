"""Tests that stale results are never reused, and that evaluation excludes training images."""

import json
import runpy
import shutil

import pytest
from helpers import make_tiny_config, write_scenes

from data_pipelines.datasets.synthetic import generate_scene
from point_jax import UserError
from point_jax.config import overridden
from point_jax.experiments import studies
from point_jax.experiments.ablation import run_studies
from point_jax.experiments.comparison import compare_methods
from point_jax.scoring.evaluator import evaluate
from point_jax.store.code_hash import hash_code
from point_jax.training.run import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """A directory with nine images, of which 0, 3 and 6 are for training, and a finished run."""
    directory = tmp_path_factory.mktemp("own")
    write_scenes(directory, 9, splits=True)
    train(make_config(directory), directory / "run")
    return directory


@pytest.fixture
def workspace(trained_directory, tmp_path):
    return shutil.copytree(trained_directory, tmp_path / "own")


def make_config(directory, **train_values):
    return make_tiny_config(
        {"data.path": str(directory / "boxes.csv"), "train": {"steps": 1} | train_values}
    )


def replace_image(directory, image_index):
    (directory / f"photos/{image_index}.jpg").write_bytes(generate_scene("val", image_index).image)


@pytest.mark.parametrize("image_index", [0, 1, 2], ids=["train", "val", "test"])
@pytest.mark.parametrize("steps", [1, 2], ids=["finished", "resuming"])
def test_train_detects_replaced_image(workspace, image_index, steps):
    # A copied dataset has the same digest.
    assert train(make_config(workspace), workspace / "run")["steps"] == 1
    replace_image(workspace, image_index)
    with pytest.raises(UserError, match="the images have changed"):
        train(make_config(workspace, steps=steps), workspace / "run")


def test_train_preserves_model_when_checkpoints_are_missing(workspace):
    shutil.rmtree(workspace / "run/checkpoints")
    weights = (workspace / "run/model.safetensors").read_bytes()
    with pytest.raises(UserError, match="cannot resume"):
        train(make_config(workspace, steps=2), workspace / "run")
    assert (workspace / "run/model.safetensors").read_bytes() == weights
    assert train(make_config(workspace), workspace / "run")["steps"] == 1


def test_evaluate_excludes_training_image_renamed_into_test_split(workspace):
    (workspace / "photos/0.jpg").replace(workspace / "photos/2.jpg")
    replace_image(workspace, 0)
    assert evaluate(str(workspace / "boxes.csv"), model=str(workspace / "run"))["images"] == 2


def test_fine_tuned_model_inherits_training_image_digests(workspace):
    csv_file = workspace / "boxes.csv"
    rows = csv_file.read_text().splitlines()
    rows = [row.replace("train", "test") if "photos/0" in row else row for row in rows]
    csv_file.write_text("\n".join(rows))
    for parent, child in (("run", "child"), ("child", "grandchild")):
        results = train(
            make_config(workspace, init_from=str(workspace / parent)), workspace / child
        )
        assert results["images"] == 3
        assert "Left out 1 test images" in results["notes"][-1]
    assert evaluate(str(csv_file), model=str(workspace / "grandchild"))["images"] == 3

    shutil.rmtree(workspace / "child")
    shutil.copytree(workspace / "run", workspace / "child")
    with pytest.raises(UserError, match=r"config\.train\.init_from has changed"):
        train(make_config(workspace, init_from=str(workspace / "child")), workspace / "grandchild")


def test_compare_preserves_results_when_data_or_methods_change(workspace, small_dataset):
    directory = workspace / "out"
    compare_methods(make_config(workspace), directory, methods=["max_scale", "most_center"])
    first_results = (directory / "results.json").read_text()
    other_data_config = overridden(make_config(workspace), {"data.path": str(small_dataset)})
    with pytest.raises(UserError, match="not from a comparison on this data"):
        compare_methods(other_data_config, directory, methods=["max_scale"])
    for _ in range(2):
        compare_methods(make_config(workspace), directory, methods=["max_scale"])
    assert [file.read_text() for file in directory.glob("earlier/*/results.json")] == [
        first_results
    ]
    replace_image(workspace, 2)
    with pytest.raises(UserError, match="not from a comparison on this data"):
        compare_methods(make_config(workspace), directory, methods=["max_scale"])


def test_compare_archives_model_when_settings_change(workspace, offline):
    for alpha in (0.5, 0.5, 0.6):
        config = overridden(
            make_config(workspace), {"personrank": {"cues": ["spatial"], "alpha": alpha}}
        )
        compare_methods(config, workspace / "out", methods=["personrank"])
    (archived_file,) = workspace.glob("out/earlier/*/personrank/fit.json")
    assert json.loads(archived_file.read_text())["choices"]["alpha"] == 0.5


def test_ablate_archives_previous_table_and_detects_replaced_image(workspace):
    def run_study(alpha):
        config = overridden(
            make_config(workspace), {"personrank": {"cues": ["spatial"], "alpha": alpha}}
        )
        list(
            run_studies(
                config,
                studies.select_studies(["personrank_hyper_edges"], config),
                1,
                workspace / "studies",
            )
        )
        return json.loads((workspace / "studies/personrank_hyper_edges.json").read_text())

    first_results = run_study(0.5)
    assert run_study(0.5) == first_results != run_study(0.6)
    assert [
        json.loads(file.read_text()) for file in workspace.glob("studies/earlier/*/*.json")
    ] == [first_results]
    replace_image(workspace, 2)
    with pytest.raises(UserError, match="the images have changed"):
        run_study(0.6)


MODULE_SOURCE = """
import types
import flax.linen as nn
import jax.numpy as jnp

GAIN = 2
STEPS = 100
pool = jnp.mean

def subtract_mean(x):
    return x - pool(x, 1, keepdims=True)

class Scale:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x * self.by

    def shift(self, x):
        return x + self.by

class Limits:
    maximum = 9

scale = Scale(4)
shift = Scale(5).shift
OPTIONS = types.SimpleNamespace(power=6)
dtype = jnp.float32
last, EPOCHS = lambda x: x[1:, ..., None], 10

class Base(nn.Module):
    _FLOOR = 7

    def squash(self, x):
        x = last(shift(scale(x))).astype(dtype) ** OPTIONS.power
        return jnp.tanh(x).clip(self._FLOOR, Limits.maximum)

class CustomRelation(Base):
    @nn.compact
    def __call__(self, people, event, mask):
        return GAIN * self.squash(subtract_mean(people)) + people.mean(1, keepdims=True)
"""


@pytest.mark.parametrize(
    ("old", "new", "changes_digest"),
    [
        ("people.mean", "people.max", True),
        ("jnp.mean", "jnp.max", True),
        ("x - pool", "x + pool", True),
        ("GAIN = 2", "GAIN = 3", True),
        ("tanh", "sin", True),
        ("Scale(4)", "Scale(3)", True),
        ("Scale(5)", "Scale(3)", True),
        ("x + self.by", "x - self.by", True),
        ("maximum = 9", "maximum = 8", True),
        ("power=6", "power=2", True),
        ("float32", "float16", True),
        ("[1:,", "[:1,", True),
        ("..., None]", "None, ...]", True),
        ("_FLOOR = 7", "_FLOOR = 1", True),
        ("None], 10", "None], 20", False),
        ("STEPS = 100", "STEPS = 200", False),
        ("mask):", 'mask):\n        "A docstring."\n\n        # A comment.', False),
        ("(1, keepdims=True)", "(\n            1,\n            keepdims=True,\n        )", False),
    ],
)
def test_code_hash_changes_only_for_semantic_edits(old, new, changes_digest, tmp_path):
    digests = []
    for name, text in (("before.py", MODULE_SOURCE), ("after.py", MODULE_SOURCE.replace(old, new))):
        (tmp_path / name).write_text(text)
        digests.append(hash_code(runpy.run_path(tmp_path / name)["CustomRelation"]()))
    assert old in MODULE_SOURCE
    assert (digests[0] != digests[1]) == changes_digest
