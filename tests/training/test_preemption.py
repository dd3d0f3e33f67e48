"""Tests recovery from SIGKILL, other signals, corrupt checkpoints and full disks."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from command_server import run_command
from helpers import load_jsonl, wait_until, write_tiny_config

from benchmarks import kills
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.errors import StoppedBySignal, UserError
from point_jax.config import overridden
from point_jax.store import checkpoints as checkpoints_module
from point_jax.store.checkpoints import Checkpoints
from point_jax.store.runs import RunRecord
from point_jax.training import loop
from point_jax.training.run import train

pytestmark = pytest.mark.slow


WEIGHTS = {"w": np.random.default_rng(0).random(100_000, np.float32)}
TRAINING_STATE = {"n": np.zeros((), np.int32)}


@pytest.fixture(scope="module")
def flags(small_dataset, tmp_path_factory):
    train_values = {"steps": 12, "log_every": 1, "checkpoint_every": 2, "validate_every": 5}
    values = {"data.path": str(small_dataset), "train": train_values}
    return [f"--config={write_tiny_config(tmp_path_factory.mktemp('config'), values)}"]


def test_train_resumes_bit_exactly_after_sigkill_during_save(flags, tmp_path):
    uninterrupted, killed = tmp_path / "unbroken", tmp_path / "killed"
    assert kills.run_training(flags, uninterrupted) == 0
    assert (
        kills.run_training(flags, killed, kills.make_saving_predicate(killed, 5)) == -signal.SIGKILL
    )
    assert kills.run_training(flags, killed) == 0
    assert kills.read_run_state(killed) == kills.read_run_state(uninterrupted)


def test_train_locks_run_directory_and_checkpoints_on_sigint(flags, tmp_path):
    long_run_flags = [
        f"--config.train.{name}=100000" for name in ("steps", "checkpoint_every", "validate_every")
    ]
    flags = [*flags, *long_run_flags, "--config.data.workers=1", f"--workdir={tmp_path}"]
    command = [sys.executable, "-m", "point_jax.train", *flags]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        wait_until((tmp_path / "metrics.jsonl").exists)
        assert "Another process is writing" in run_command("train", *flags).stderr
        os.killpg(process.pid, signal.SIGINT)  # like a terminal, signals the workers too
        message = process.communicate(timeout=30)[1]
    finally:
        process.kill()
    step = load_jsonl(tmp_path / "metrics.jsonl")[-1]["step"]
    assert process.returncode == 130
    assert f"with step {step} saved" in message
    assert "Traceback" not in message
    assert "leaked" not in message
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.latest_step == step


def test_train_repeats_validation_interrupted_by_sigterm(
    run_config, finished_run, tmp_path, monkeypatch
):
    score, validations = loop.score_ranker, []

    def score_with_sigterm(*arguments, **options):
        validations.append(None)
        if len(validations) == 2:
            signal.raise_signal(signal.SIGTERM)
        return score(*arguments, **options)

    monkeypatch.setattr(loop, "score_ranker", score_with_sigterm)
    with pytest.raises(StoppedBySignal, match="step 5 saved"):
        train(run_config, tmp_path)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    # Corrupts the checkpoint of step 5, so that training resumes from the previous one.
    shutil.rmtree(tmp_path / "checkpoints/5/training")
    train(run_config, tmp_path)
    assert kills.read_run_state(tmp_path) == kills.read_run_state(finished_run)


def find_largest_file(directory):
    return max(
        (file for file in directory.rglob("*") if file.is_file()),
        key=lambda file: file.stat().st_size,
    )


def flip_one_bit(step_directory):
    content = bytearray((file := find_largest_file(step_directory)).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate_all_files(step_directory):
    for file in step_directory.rglob("*"):
        if file.is_file():
            file.write_bytes(b"")


@pytest.mark.parametrize(
    "corrupt",
    [
        flip_one_bit,
        truncate_all_files,
        lambda step: (step / "metrics/metrics").unlink(),
        lambda step: find_largest_file(step).unlink(),
        lambda step: os.truncate(find_largest_file(step), 100),
        lambda step: [shutil.rmtree(part) for part in step.iterdir() if part.is_dir()],
    ],
)
def test_restore_falls_back_and_warns_on_corrupt_latest_checkpoint(corrupt, tmp_path, capsys):
    with Checkpoints(tmp_path, writable=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save_checkpoint(
                step, {"w": step * WEIGHTS["w"]}, TRAINING_STATE, 10.0 * step
            )
    corrupt(tmp_path / "checkpoints/2")

    with Checkpoints(tmp_path) as checkpoints:
        step, variables, _ = checkpoints.restore_latest(WEIGHTS, TRAINING_STATE)
    assert (step, variables["w"].tolist()) == (1, WEIGHTS["w"].tolist())
    assert "checkpoints/2 is corrupt" in capsys.readouterr().err
    with Checkpoints(tmp_path, writable=True) as checkpoints:
        checkpoints.archive_after(1)
        assert (tmp_path / "damaged/1/2").is_dir()
        checkpoints.save_checkpoint(2, WEIGHTS, TRAINING_STATE, 20.0)
        assert checkpoints.restore_best()["w"].tolist() == WEIGHTS["w"].tolist()


def test_save_reports_full_disk_and_preserves_earlier_checkpoints(tmp_path):
    with Checkpoints(tmp_path, writable=True) as checkpoints:
        for step in (1, 2):
            checkpoints.save_checkpoint(step, WEIGHTS, TRAINING_STATE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match="checkpoints/3 cannot be written: File too large"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with Checkpoints(tmp_path, writable=True) as checkpoints:
                checkpoints.save_checkpoint(3, WEIGHTS, TRAINING_STATE)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with Checkpoints(tmp_path, writable=True) as checkpoints:
        assert checkpoints.restore_latest(WEIGHTS, TRAINING_STATE)[0] == 2
        assert (tmp_path / "checkpoints/1").exists()
        checkpoints.save_checkpoint(3, WEIGHTS, TRAINING_STATE)


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        OSError(errno.EIO, "Input/output error"),
        MemoryError(),
        ValueError("UNAVAILABLE: Error reading from the bucket"),
    ],
    ids=repr,
)
def test_restore_retries_transient_errors_without_discarding_checkpoint(
    error, run_config, finished_run, tmp_path, monkeypatch
):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    before = {file: file.read_bytes() for file in directory.rglob("checkpoints/*/*/**/d/*")}
    restore, failures = ocp.CheckpointManager.restore, [error] * 5

    def restore_with_failures(*arguments, **options):
        if failures:
            raise failures.pop()
        return restore(*arguments, **options)

    monkeypatch.setattr(ocp.CheckpointManager, "restore", restore_with_failures)
    monkeypatch.setattr(checkpoints_module, "_RETRY_DELAYS_SECONDS", (0, 0, 0))
    extended_config = overridden(run_config, {"train.steps": 8})
    with pytest.raises(UserError, match=r"checkpoints/7 could not be read.*Nothing was changed"):
        train(extended_config, directory)
    assert before
    assert before == {file: file.read_bytes() for file in before}
    dataset = open_dataset(extended_config.data.path)
    # Succeeds on a retry.
    assert (
        loop.Trainer(
            RunRecord(extended_config, "body", ""), dataset, directory
        ).restore_or_initialize()[0]
        == 7
    )


def test_train_reports_log_write_failure_without_traceback(flags, small_dataset, tmp_path):
    open_dataset(str(small_dataset))
    command = [sys.executable, "-m", "point_jax.train", *flags, f"--workdir={tmp_path}"]
    # The logged image exceeds this limit.
    process = subprocess.run(
        [
            "bash",
            "-c",
            'ulimit -f 30 && exec "$@"',
            "-",
            *command,
        ],
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert process.returncode == 1
    assert "cannot be written: File too large" in process.stderr
    assert "Traceback" not in process.stderr
