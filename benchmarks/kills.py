"""Sends SIGKILL to a run at random times, resumes it, and compares it with an uninterrupted run.

python -m benchmarks.kills --trials=20
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from absl import flags

from point_jax.cli import runner

FLAGS = flags.FlagValues()
flags.DEFINE_integer(
    "trials",
    20,
    "The number of trials. Every second one is killed during a save.",
    flag_values=FLAGS,
)

_TRAIN_FLAGS = ["--config=demo", "--config.train.steps=60", "--config.train.log_every=1"]
_TRAIN_FLAGS += ["--config.train.checkpoint_every=7", "--config.train.validate_every=25"]


def read_run_state(run_directory: Path) -> dict[str, Any]:
    """Returns what must be reproducible: the losses, the results and the last checkpoint."""
    entries = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    results = json.loads((run_directory / "results.json").read_text())
    last_checkpoint = run_directory.resolve() / "checkpoints" / str(results["steps"])
    with ocp.PyTreeCheckpointer() as reader:
        arrays = jax.tree.leaves(
            [reader.restore(last_checkpoint / part) for part in ("variables", "training")]
        )
    return {
        "losses": [(entry["step"], entry["loss"], entry.get("val_mAP")) for entry in entries],
        "results": results,
        "state": [array.tobytes() for array in arrays],
    }


def run_training(
    flags: Sequence[str], run_directory: Path, should_kill: Callable[[], bool] | None = None
) -> int:
    """Trains in a subprocess, which is killed once `should_kill()`. Returns its exit status."""
    command = [sys.executable, "-m", "point_jax.train", *flags, f"--workdir={run_directory}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while should_kill and process.poll() is None:
            if should_kill():
                process.kill()
            time.sleep(0.002)
    return process.returncode


def make_saving_predicate(run_directory: Path, step: int) -> Callable[[], bool]:
    """Returns a predicate for whether a checkpoint at or after `step` is partially written."""
    return lambda: any(
        int(path.name.split(".")[0]) >= step and not (path / "commit_success.txt").exists()
        for path in run_directory.glob("checkpoints/[0-9]*")
    )


def main() -> None:
    rng, passed_count = random.Random(0), 0
    with tempfile.TemporaryDirectory() as work_directory:
        run_training(_TRAIN_FLAGS, Path(work_directory, "warm-up"))
        start = time.monotonic()
        run_training(_TRAIN_FLAGS, Path(work_directory, "unbroken"))
        seconds = time.monotonic() - start
        expected = read_run_state(Path(work_directory, "unbroken"))
        for trial in range(FLAGS.trials):
            run_directory, status = Path(work_directory, str(trial)), 0
            while status == 0:  # retries if the run finished before the signal
                run_directory = run_directory.with_name(f"{run_directory.name}+")
                step, delay = rng.randrange(60), rng.uniform(0.25, 1) * seconds
                deadline = time.monotonic() + delay
                description = (
                    f"while saving, from step {step} on" if trial % 2 else f"after {delay:.1f} s"
                )
                should_kill = (
                    make_saving_predicate(run_directory, step)
                    if trial % 2
                    else lambda deadline=deadline: time.monotonic() > deadline
                )
                status = run_training(_TRAIN_FLAGS, run_directory, should_kill)
            is_equal = (
                status == -9
                and run_training(_TRAIN_FLAGS, run_directory) == 0
                and read_run_state(run_directory) == expected
            )
            passed_count += is_equal
            print(f"Killed {description}: {'equal' if is_equal else 'DIFFERENT'}", flush=True)
    print(f"{passed_count} of {FLAGS.trials} equal the unbroken run, bit for bit.")
    sys.exit(passed_count < FLAGS.trials)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
