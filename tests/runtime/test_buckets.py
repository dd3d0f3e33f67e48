"""Tests datasets and run directories in a bucket, using a local Cloud Storage emulator."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from command_server import run_command
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server
from helpers import write_scenes, write_tiny_config
from upath import UPath

from data_pipelines.errors import UserError
from data_pipelines.utils import bucket_lock, files, paths
from launch import local

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The emulator's URL, and environment variables that direct every client to it."""
    download = objects.download

    def download_with_generation(request, response, storage, *arguments, **options):
        """Adds the x-goog-generation header, which TensorStore requires and the emulator omits."""
        with contextlib.suppress(NotFound):
            file_object = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = file_object["generation"]
        download(request, response, storage, *arguments, **options)

    monkeypatch.setattr(objects, "download", download_with_generation)
    for _, methods in HANDLERS:
        if methods.get("GET") is download:
            monkeypatch.setitem(methods, "GET", download_with_generation)
    host = f"127.0.0.1:{(port := local.find_free_port())}"
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    environment = {name: value for name, value in os.environ.items() if "GOOGLE" not in name}
    environment |= dict.fromkeys(
        ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}"
    )
    environment |= dict.fromkeys((f"GCE_METADATA_{name}" for name in ("HOST", "IP", "ROOT")), host)
    environment |= {
        "HOME": str(tmp_path),
        "NO_GCE_CHECK": "true",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GS": '{"token": "anon"}',
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    yield f"http://{host}", environment
    server.stop()


def test_train_resumes_and_predicts_from_bucket(bucket, tmp_path):
    address, environment = bucket
    write_scenes(tmp_path / "data", 6, splits=True)
    for file in (tmp_path / "data").rglob("*.*"):
        name = file.relative_to(tmp_path).as_posix()
        upload_url = f"{address}/upload/storage/v1/b/bucket/o?uploadType=media&name={name}"
        urllib.request.urlopen(
            urllib.request.Request(
                upload_url, file.read_bytes(), {"Content-Type": "application/octet-stream"}
            )
        ).close()
    config_values = {
        "data.path": "gs://bucket/data",
        "train.log_every": 1,
        "train.checkpoint_every": 1,
    }
    flags = [f"--config={write_tiny_config(tmp_path, config_values)}", "--workdir=gs://bucket/run"]
    (working_directory := tmp_path / "here").mkdir()

    def run_successfully(*command):
        process = run_command(*command, env=environment, cwd=working_directory)
        assert process.returncode == 0, process.stderr
        return process

    def read_run_file(name):
        with urllib.request.urlopen(
            f"{address}/download/storage/v1/b/bucket/o/run%2F{name}?alt=media"
        ) as response:
            return response.read().decode()

    run_successfully("train", *flags, "--config.train.steps=2")
    # The second process must see the checkpoints that the first writes and removes.
    launcher = [sys.executable, Path(local.__file__), "--processes=2"]
    resumed = subprocess.run(
        [*launcher, "train", *flags, "--config.train.steps=6"],
        env=environment,
        cwd=working_directory,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert resumed.returncode == 0, resumed.stderr
    assert "at step 2" in resumed.stderr
    steps = [json.loads(line)["step"] for line in read_run_file("metrics.jsonl").splitlines()]
    assert steps == list(range(1, 7))
    assert json.loads(read_run_file("results.json"))["steps"] == 6
    assert not list(working_directory.iterdir())
    boxes = "--boxes=gs://bucket/data/boxes.csv"
    process = run_successfully(
        "predict", "--model=gs://bucket/run", boxes, "--output=o", "gs://bucket/data/photos"
    )
    assert "Ranked 6 images, 0 of them" in process.stderr


def test_bucket_lock_excludes_live_holder_and_replaces_stale_lock(monkeypatch):
    monkeypatch.setattr(bucket_lock, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(paths, "is_local", lambda _: False)
    lock = UPath("memory://bucket/run/.lock")
    lock.write_text("of a process that was killed")
    with (
        files.acquire_lock(lock, lock.parent),
        pytest.raises(UserError, match="Another process is writing"),
        files.acquire_lock(lock, lock.parent),
    ):
        pass
    assert not lock.exists()
