"""Tests the launch scripts against fakes that record their calls and run the workers locally."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import load_jsonl, wait_until

LAUNCH_DIRECTORY = Path(__file__).parents[1] / "launch"
FAKES_DIRECTORY = Path(__file__).parent / "fakes"
SHELL_SPECIAL_ARGUMENTS = [
    "--workdir=gs://b/a run",
    '--note=it\'s "x" $(touch ran) `y` \\ & é',
    "",
    "--two=a\nb",
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the workers are Linux machines"),
]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{FAKES_DIRECTORY}:{os.environ['PATH']}")
    settings = {
        "NAME": "pod",
        "ZONE": "z",
        "TYPE": "v5litepod-16",
        "VERSION": "v",
        "POLL_SECONDS": "0",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"TPU_{name}", value)
    monkeypatch.setenv("CLOUD", str(tmp_path))
    monkeypatch.setenv("REAL_PYTHON", sys.executable)
    return tmp_path


def run_tpu_script(*arguments, answer="", exit_code=0):
    command = [LAUNCH_DIRECTORY / "tpu.sh", *arguments]
    process = subprocess.run(
        command, input=answer, capture_output=True, text=True, timeout=60, check=False
    )
    assert process.returncode == exit_code, process.stderr
    return process.stdout + process.stderr


def list_gcloud_actions(cloud):
    calls = load_jsonl(cloud / "calls") if (cloud / "calls").exists() else []
    return [" ".join(call[2:4]) for call in calls if call[3] != "list"]


@pytest.mark.parametrize(
    "arguments", [["create"], ["delete"], ["resume", "train", *SHELL_SPECIAL_ARGUMENTS]]
)
@pytest.mark.parametrize("options", [[], ["--spot", "--queued"]])
def test_tpu_dry_run_does_not_call_gcloud(cloud, options, arguments):
    assert "gcloud compute tpus" in run_tpu_script("--dry-run", *options, *arguments)
    assert "put --dry-run before" in run_tpu_script(*options, *arguments, "--dry-run", exit_code=1)
    assert not list(cloud.iterdir())


def test_tpu_create_requires_confirmation(cloud):
    for answer in ("", "n\n"):
        assert "v5litepod-16 in z. It COSTS MONEY" in run_tpu_script(
            "create", answer=answer, exit_code=1
        )
    assert "gs://" in run_tpu_script("--yes", "resume", "train", "--workdir=runs/x", exit_code=1)
    assert not list_gcloud_actions(cloud)


@pytest.mark.parametrize("kind", ["tpu-vm", "queued-resources"])
def test_tpu_script_manages_pod_lifecycle(cloud, kind):
    options = ["--spot", *["--queued"] * (kind != "tpu-vm")]
    run_tpu_script(*options, "create", answer="y\n")
    assert "--spot" in load_jsonl(cloud / "calls")[0]
    run_tpu_script("install")
    run_tpu_script("run", "train", *SHELL_SPECIAL_ARGUMENTS)
    workers = [cloud / f"worker{index}" for index in range(2)]

    def assert_running():
        for worker in workers:
            wait_until((file := worker / "point_jax/arguments").exists, 20)
            assert json.loads(file.read_text()) == [
                "-u",
                "-m",
                "point_jax.train",
                *SHELL_SPECIAL_ARGUMENTS,
            ]

    assert_running()
    with tarfile.open(workers[1] / "point_jax.tgz") as archive:
        assert "point_jax/train.py" in archive.getnames()
        assert not any(name.startswith((".", "runs", "data/")) for name in archive.getnames())
    assert "a command is running" in run_tpu_script(
        "run", "train", *SHELL_SPECIAL_ARGUMENTS, exit_code=1
    )
    run_tpu_script("stop")
    assert "saved\ntrain ended with status 143" in run_tpu_script("logs", "1")
    assert run_tpu_script("logs").count("ended with status") == 2  # either worker may be process 0

    (cloud / "tpu-vm").write_text("PREEMPTED")
    run_tpu_script("--yes", "--spot", "resume", "train", *SHELL_SPECIAL_ARGUMENTS)
    assert_running()
    run_tpu_script("stop")
    run_tpu_script("delete")
    assert "There is no pod" in run_tpu_script("delete")
    lifecycle_actions = [
        action for action in list_gcloud_actions(cloud) if action.endswith(("create", "delete"))
    ]
    assert lifecycle_actions == [f"{kind} create", f"{kind} delete"] * 2
    assert not list(cloud.rglob("ran"))


@pytest.mark.parametrize(
    ("command", "exit_code", "is_requeued"),
    [("train", 0, False), ("train", 1, False), ("train", 143, True), ("evaluate", 143, False)],
)
def test_slurm_requeues_only_training_stopped_by_sigterm(cloud, command, exit_code, is_requeued):
    (python := cloud / "python").write_text(
        f'#!/bin/sh\nprintf "%s|" "$@" > {cloud}/seen; exit {exit_code}'
    )
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python), "SLURM_JOB_ID": "7", "TASKS": "1"}
    process = subprocess.run(
        [LAUNCH_DIRECTORY / "slurm.sbatch", command, *SHELL_SPECIAL_ARGUMENTS],
        env=environment,
        check=False,
    )
    assert process.returncode == exit_code
    assert (cloud / "seen").read_text() == "|".join(
        ["-u", "-m", f"point_jax.{command}", *SHELL_SPECIAL_ARGUMENTS, ""]
    )
    assert (cloud / "scontrol").exists() == is_requeued


def test_slurm_tasks_form_one_cluster(cloud, small_dataset):
    job_variables = {"PYTHON": sys.executable, "SLURM_JOB_ID": str(os.getpid()), "TASKS": "2"}
    command = [
        LAUNCH_DIRECTORY / "slurm.sbatch",
        "evaluate",
        "--model=max_scale",
        f"--data={small_dataset}",
    ]
    process = subprocess.run(
        command,
        env=os.environ | job_variables,
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert process.stdout.count("on 5 images") == 1


def test_slurm_tasks_with_different_flags_do_not_form_cluster(cloud):
    task = (
        '"$REAL_PYTHON" -m point_jax.predict --model=max_scale --output=o --shard=$SLURM_PROCID/2'
    )
    environment = os.environ | {"SLURM_JOB_ID": str(os.getpid() + 1), "TASKS": "2"}
    for flag, message in (("", "differ in --shard"), (" --processes=1", "no images")):
        command = ["srun", "--cpus-per-task=1", "sh", "-c", task + flag]
        process = subprocess.run(
            command,
            env=environment,
            cwd=cloud,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert process.stderr.count(message) == 2
