"""Tests multi-process jobs over loopback: topology invariance, and failures without deadlock."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from command_server import run_command
from helpers import load_jsonl, make_scene_entries, wait_until, write_dataset, write_tiny_config

from launch import local
from point_jax.config import overridden
from point_jax.configs import read_config
from point_jax.predicting.run import predict
from point_jax.runtime import distributed
from point_jax.scoring.evaluator import evaluate
from point_jax.training.run import train

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[2]
STEP_COUNT = 8


@pytest.fixture(autouse=True)
def shared_compilation_cache(monkeypatch):
    """Sets a compilation cache directory, since multi-process jobs have none by default."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", f"{os.environ['XDG_CACHE_HOME']}/jobs")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A config whose validation split leaves a process idle, and whose batch a device."""
    directory = tmp_path_factory.mktemp("cluster")
    sizes = {"train": 7, "val": 1, "test": 5}
    write_dataset(
        directory, {split: make_scene_entries(split, size) for split, size in sizes.items()}
    )
    train_values = {"train.steps": STEP_COUNT, "train.log_every": 1, "train.validate_every": 4}
    return write_tiny_config(directory, {"data.path": str(directory), **train_values})


@pytest.fixture(scope="module")
def single_process_run(config):
    """The directory of a reference run on one process with four devices."""
    train(read_config(config), config.parent / "run")
    return config.parent / "run"


def run_distributed(*command):
    arguments = [sys.executable, ROOT / "launch/local.py", "--processes=2", "--devices=2", *command]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=300, check=False)
    assert process.returncode == 0, process.stderr
    return process


def read_losses(directory):
    return {line["step"]: line["loss"] for line in load_jsonl(directory / "metrics.jsonl")}


def test_train_losses_are_identical_across_topology_changes(config, single_process_run, tmp_path):
    flags = [f"--config={config}", f"--workdir={tmp_path}"]
    assert run_command("train", *flags, "--config.train.steps=2").returncode == 0  # 1 × 1
    process = run_distributed("train", *flags, "--config.train.steps=6")  # 2 × 2
    assert process.stdout.count("test mAP") == process.stderr.count("Resuming") == 1
    assert len(list(tmp_path.glob("events.*"))) == 2
    train(read_config(config), tmp_path)  # 1 × 4

    assert len(load_jsonl(tmp_path / "metrics.jsonl")) == STEP_COUNT
    assert read_losses(tmp_path) == pytest.approx(read_losses(single_process_run), abs=1e-4)


def test_two_process_evaluate_and_predict_match_single_process(
    config, single_process_run, tmp_path
):
    data, model = str(config.parent), str(single_process_run)
    run_distributed(
        "evaluate", f"--model={model}", f"--data={data}", f"--output={tmp_path}/scores.json"
    )
    assert json.loads((tmp_path / "scores.json").read_text()) == evaluate(data, model=model)

    run_distributed(
        "predict", f"--model={model}", f"--boxes={data}", f"--output={tmp_path}/two.jsonl"
    )
    predict([], model=model, boxes=data, output=f"{tmp_path}/one.jsonl")
    single_process_lines, two_process_lines = (
        load_jsonl(tmp_path / name) for name in ("one.jsonl", "two.jsonl")
    )
    assert len(single_process_lines) == 13
    for expected, actual in zip(single_process_lines, two_process_lines, strict=True):
        assert expected["image"] == actual["image"]
        np.testing.assert_allclose(
            *([person["score"] for person in line["people"]] for line in (expected, actual)),
            atol=1e-5,
        )


def test_job_checkpoints_on_sigterm_and_exits_on_sigkill_of_one_process(
    config, single_process_run, tmp_path
):
    directory = shutil.copytree(single_process_run, tmp_path / "run")
    long_run_flags = ["--config.train.steps=100000", "--config.train.validate_every=100000"]
    last_step = STEP_COUNT
    for target_index, signal_number in ((1, signal.SIGTERM), (1, signal.SIGKILL)):
        processes = local.start_processes(
            2, 2, ["train", f"--config={config}", f"--workdir={directory}", *long_run_flags]
        )
        try:
            log = directory / "metrics.jsonl"
            wait_until(lambda: log.read_text().count("\n") > last_step + 3)  # noqa: B023
            processes[target_index].send_signal(signal_number)
            exit_codes = [process.wait(60) for process in processes]
        finally:
            for process in processes:
                process.kill()
        if signal_number == signal.SIGTERM:
            assert exit_codes == [143, 143]
            last_step = max(read_losses(directory))
            assert (directory / "checkpoints" / str(last_step)).exists()
        else:
            assert 0 not in exit_codes
    assert (
        train(overridden(read_config(config), {"train.steps": last_step + 1}), directory)["images"]
        == 5
    )


def test_user_error_in_one_process_propagates_to_all(config, tmp_path):
    flags = ["--coordinator=127.0.0.1:{}", "--processes=2", "--model=max_scale"]
    port = local.find_free_port()
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "point_jax.evaluate", f"--process_id={index}", f"--data={data}"]
            + [flag.format(port) for flag in flags],
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, data in enumerate([config.parent, tmp_path / "unmounted"])
    ]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert all(process.returncode for process in processes)
    assert "no dataset at" in errors[0]
    assert "Traceback" not in "".join(errors)


@pytest.mark.parametrize(
    ("nodes", "coordinator"), [("gpu[03-05,09],big1", "gpu03"), ("big1,gpu[1-2]", "big1")]
)
def test_slurm_coordinator_binds_only_to_node_address(nodes, coordinator, monkeypatch):
    def resolve_host(host, port, **_):
        assert host == coordinator
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.0.7", port))]

    def raise_bind_address(address, count, index, coordinator_bind_address, **_):
        assert (address, count, index) == (f"{coordinator}:61447", 2, 0)
        raise InterruptedError(coordinator_bind_address)

    slurm_variables = {"JOB_ID": "7", "STEP_NODELIST": nodes, "STEP_NUM_TASKS": "2", "PROCID": "0"}
    for name, value in (slurm_variables | {"STEP_NUM_NODES": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setattr(jax.distributed, "initialize", raise_bind_address)
    with pytest.raises(InterruptedError, match=r"^127\.0\.0\.7:61447$"):
        distributed.initialize_job(None, None, None)
