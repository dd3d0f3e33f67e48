"""Tests the current and earlier model formats, `export`, and loading from the Hub."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from command_server import run_command
from helpers import build_training_model, load_jsonl, make_noise_image

import point_jax
from point_jax import UserError
from point_jax.config import overridden
from point_jax.configs import read_config
from point_jax.exporting.directory import export_directory
from point_jax.models.build import get_abstract_variables
from point_jax.store.checkpoints import Checkpoints
from point_jax.store.runs import read_record
from point_jax.training.optimizer import build_optimizer, build_schedule
from point_jax.training.run import train
from point_jax.training.state import create_train_state

pytestmark = pytest.mark.slow


STORED_MODEL_DIRECTORIES = sorted((Path(__file__).parents[1] / "stored_models").glob("*/*"))
BOXES = [[2, 3, 20, 40], [25, 5, 40, 30], [44, 10, 60, 47]]


def compute_logits(model, config=None):
    return point_jax.load(model, config).rank(make_noise_image(48, 64), BOXES).logits


@pytest.mark.parametrize(
    "directory",
    STORED_MODEL_DIRECTORIES,
    ids=lambda directory: f"{directory.parent.name}/{directory.name}",
)
@pytest.mark.filterwarnings("ignore:.*synthetic scenes")
def test_every_stored_format_version_loads_and_exports(directory, tmp_path):
    expected = json.loads((directory / "expected.json").read_text())
    logits = compute_logits(directory)
    # OpenCV 4 and 5 round differently. The ranking depends only on differences between logits.
    np.testing.assert_allclose(logits, expected, 1e-3, min(3e-3, 0.05 * np.abs(expected).max()))
    np.testing.assert_allclose(np.diff(logits), np.diff(expected), atol=0.05 * np.ptp(expected))
    export_directory(directory, tmp_path / "exported")
    np.testing.assert_array_equal(compute_logits(tmp_path / "exported"), logits)
    assert (
        point_jax.load(tmp_path / "exported").trained_on.photos
        == point_jax.load(directory).trained_on.photos
    )

    if not (directory / "checkpoints").exists():
        return
    config = read_record(directory).config
    model = build_training_model(config)
    optimizer = build_optimizer(
        config.train, build_schedule(config.train, 1), model.get_parameter_role
    )
    shapes = jax.eval_shape(
        lambda variables: create_train_state(variables, optimizer), get_abstract_variables(model)
    )
    with Checkpoints(directory) as checkpoints:
        assert checkpoints.restore_latest(*shapes)[2]["updates"] == 5


def test_format_3_run_with_custom_modules_resumes(tmp_path, monkeypatch):
    """Version 0.3.0 wrote the run, and `expected.json` has the losses that it resumed with."""
    shutil.copytree(Path(__file__).parents[1] / "stored_runs/custom_modules", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    assert np.isfinite(compute_logits("run", config="config.py")).all()
    train(overridden(read_config("config.py"), {"train.steps": 4}), Path("run"))
    losses = [line["loss"] for line in load_jsonl(Path("run/metrics.jsonl"))]
    assert losses == pytest.approx(json.loads(Path("expected.json").read_text()), rel=0.01)
    assert Path("run/results-2-steps.json").exists()


@pytest.fixture(scope="module")
def exported_model(finished_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported") / "a model"
    process = run_command(
        "export", f"--model={finished_run}", "--format=folder", f"--output={directory}"
    )
    assert process.returncode == 0, process.stderr
    return directory


def test_export_writes_model_files_and_card_without_local_paths(
    exported_model, finished_run, small_dataset
):
    assert {file.name for file in exported_model.iterdir()} == {
        "model.json",
        "model.safetensors",
        "README.md",
    }
    for file in exported_model.iterdir():
        assert small_dataset.name.encode() not in file.read_bytes()
    assert (
        huggingface_hub.ModelCard.load(exported_model / "README.md").data.library_name
        == "point_jax"
    )
    np.testing.assert_array_equal(compute_logits(exported_model), compute_logits(finished_run))
    with pytest.raises(UserError, match="exists already"):
        export_directory(exported_model, finished_run)


def test_load_restores_model_from_run_config_and_checkpoints(
    exported_model, finished_run, tmp_path
):
    shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("model.*"))
    np.testing.assert_array_equal(compute_logits(tmp_path / "run"), compute_logits(exported_model))
    assert (
        point_jax.load(tmp_path / "run").fingerprint == point_jax.load(exported_model).fingerprint
    )


def test_load_imports_no_training_dependencies(finished_run):
    code = """
import sys, numpy, point_jax
point_jax.load(sys.argv[1]).rank(numpy.zeros((9, 9, 3), "B"), [[1, 1, 5, 5]])
watched = {"flax", "orbax.checkpoint", "tensorflow_datasets", "grain", "torch"}
print(sorted(watched & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code, finished_run]) == b"['flax']\n"


def test_load_resolves_hub_url(exported_model, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--someone--ranker"
    shutil.copytree(exported_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("hf://someone/ranker", f"hf://someone/ranker@{commit}"):
        np.testing.assert_array_equal(compute_logits(name), compute_logits(exported_model))
    with pytest.raises(UserError, match="hf://someone/other could not be downloaded"):
        point_jax.load("hf://someone/other")


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        (
            "model.safetensors",
            lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
            "corrupt",
        ),
        ("model.safetensors", lambda content: content[:100], "corrupt"),
        ("model.json", lambda content: content[:100], "corrupt"),
        (
            "model.json",
            lambda content: content.replace(b'"modules": 1', b'"modules": 0'),
            r"has shape \(8,\), but model.json expects",
        ),
        ("model.json", lambda content: content.replace(b'"resnet18"', b'"os.system"'), "no trunk"),
        ("model.json", lambda content: content.replace(b'"point"', b'"os"'), "unknown method"),
        (
            "model.json",
            lambda content: content.replace(b'version": 4', b'version": 99'),
            "version 99; upgrade",
        ),
    ],
)
def test_load_rejects_modified_model_files(name, corrupt, message, exported_model, tmp_path):
    directory = shutil.copytree(exported_model, tmp_path / "model")
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        point_jax.load(directory)


def test_load_reports_invalid_model_directories(finished_run, tmp_path):
    with pytest.raises(UserError, match=r"is not a model.*max_scale"):
        point_jax.load(tmp_path)
    directory = shutil.copytree(
        finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("model.*")
    )
    for variables in directory.glob("checkpoints/*/variables"):
        shutil.rmtree(variables)
    with pytest.raises(UserError, match=r"checkpoints/\d is corrupt"):
        point_jax.load(directory)
    shutil.rmtree(directory / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint"):
        point_jax.load(directory)
    (directory / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="version 99; upgrade"):
        point_jax.load(directory)
