import gc
import logging
import os

import huggingface_hub.constants
import jax
import pytest
from helpers import make_scene_entries, make_tiny_config, write_dataset
from video_files import ColorDetector

from point_jax.cli.runner import StderrHandler
from point_jax.detectors.base import DETECTORS
from point_jax.runtime import compilation_cache, hub
from point_jax.training.run import train

# Compilation dominates the test time. These flags and a shared compilation cache reduce it, in
# subprocesses too.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_gpu_deterministic_ops=true"
if jax.__version_info__ < (0, 11):  # the legacy emitters compile three times as fast
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share a GPU
os.environ["POINT_JAX_SPEAKER_URL"] = "file:///no/speaker/weights"  # no test downloads them
gc.set_threshold(100_000, 50, 100)  # tracing allocates many objects but creates few cycles
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
hub.clamp_timeouts()  # also applies to downloads by transformers

# Messages go to standard error, as they do in a command.
for package in ("point_jax", "data_pipelines"):
    logging.getLogger(package).addHandler(StderrHandler())
    logging.getLogger(package).setLevel(logging.INFO)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = (
        base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    )
    os.environ["TFDS_DATA_DIR"] = str(base_directory / "tfds")
    os.environ["HF_HOME"] = huggingface_hub.constants.HF_HOME  # reuses cached downloads
    os.environ["XDG_CACHE_HOME"] = str(shared_directory / "caches")
    compilation_cache.enable_cache()


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """A dataset of 15 synthetic scenes in the NCAA layout."""
    sizes = {"train": 7, "val": 3, "test": 5}
    splits = {split: make_scene_entries(split, size) for split, size in sizes.items()}
    return write_dataset(tmp_path_factory.mktemp("dataset"), splits)


@pytest.fixture(scope="session")
def run_config(small_dataset):
    return make_tiny_config(
        {
            "data.path": str(small_dataset),
            "train.steps": 7,
            "train.log_every": 1,
            "train.checkpoint_every": 2,
            "train.validate_every": 3,
        }
    )


@pytest.fixture(scope="session")
def finished_run(run_config, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("runs") / "finished"
    train(run_config, run_directory)
    return run_directory


@pytest.fixture
def video_directory(tmp_path, monkeypatch):
    """Changes to an empty directory, and registers the detector of the synthetic videos."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(DETECTORS._classes, "by_color", ColorDetector)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Empties the Hugging Face Hub cache and disables downloads."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "no hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
