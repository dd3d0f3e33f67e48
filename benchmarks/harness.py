"""Runs interleaved trials. Each worker is a process, which is suspended between its trials."""

import contextlib
import dataclasses
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.cases import Case
from data_pipelines.errors import UserError

JAX_MODE = "ours"

_SECONDS_PER_TRIAL = 0.5
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS_PER_COMPARISON = 3, 15, 30


@dataclasses.dataclass(frozen=True)
class WorkerSpec:
    """A worker's case and settings. `mode` is `JAX_MODE` or a PyTorch mode."""

    case: Case
    mode: str
    dtype: str
    work_directory: str
    face_detector: str | None = None


class Job(NamedTuple):
    """`run_trial` returns the case's duration in seconds. `scores` verify that workers agree."""

    run_trial: Callable[[], float]
    scores: Sequence[float] = ()


class BenchmarkWorker:
    """A subprocess for one `WorkerSpec`, which starts to compile and warm up on construction."""

    def __init__(self, spec: WorkerSpec, python: str = sys.executable) -> None:
        self.spec = spec
        module = "benchmarks.jax_worker" if spec.mode == JAX_MODE else "benchmarks.torch_worker"
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-m", module, json.dumps(dataclasses.asdict(spec))],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.scores: list[float] = []
        self.peak_gb = 0.0
        self._is_ready = False

    def wait_until_ready(self) -> Self:
        if not self._is_ready:
            self.scores = self._read_response()["scores"]
            self._is_ready = True
        return self

    def run_trial(self) -> float:
        self._process.send_signal(signal.SIGCONT)
        print(file=self._process.stdin, flush=True)
        response = self._read_response()
        self.peak_gb = response["peak_gb"]
        return response["seconds"]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _read_response(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            raise UserError(f"{self.spec.mode} failed:\n{self._log.read()[-2000:]}")
        self._process.send_signal(signal.SIGSTOP)  # idle threads spin, and would slow the others
        return json.loads(line)


class WorkerPool(contextlib.ExitStack):
    """Provides warmed-up workers, and kills the remaining ones on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._idle_workers: dict[tuple[WorkerSpec, str], BenchmarkWorker] = {}

    def start_workers(self, specs: Iterable[tuple[WorkerSpec, str]]) -> None:
        """Starts a worker for each (spec, interpreter) concurrently, and waits for all of them."""
        self._idle_workers = {key: self._start_worker(*key) for key in specs}
        for worker in self._idle_workers.values():
            with contextlib.suppress(UserError):  # `acquire_worker` raises it again
                worker.wait_until_ready()

    def acquire_worker(self, spec: WorkerSpec, python: str = sys.executable) -> BenchmarkWorker:
        worker = self._idle_workers.pop((spec, python), None) or self._start_worker(spec, python)
        return worker.wait_until_ready()

    def _start_worker(self, spec: WorkerSpec, python: str) -> BenchmarkWorker:
        return self.enter_context(contextlib.closing(BenchmarkWorker(spec, python)))


def run_interleaved(workers: Sequence[BenchmarkWorker]) -> list[dict[str, Any]]:
    """Returns each worker's timings. Trials are interleaved, so that all see the same load."""
    rounds: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS_PER_COMPARISON
    while len(rounds) < (_MAX_ROUNDS if time.monotonic() < deadline else _MIN_ROUNDS):
        rounds.append([worker.run_trial() for worker in workers])
    return [
        {
            "mode": worker.spec.mode,
            "dtype": worker.spec.dtype,
            "median": statistics.median(seconds),
            "seconds": seconds,
            "peak_host_gb": worker.peak_gb,
        }
        for worker, seconds in zip(workers, zip(*rounds, strict=True), strict=True)
    ]


def make_trial(
    function: Callable[[], object], wait: Callable[[Any], object] = id, burst_size: int = 1
) -> Callable[[], float]:
    """Warms up `function`, and returns a trial that measures the median seconds of a call.

    An accelerator is timed in bursts of `burst_size` calls, so that dispatch overlaps computation
    as in real use.
    """

    def time_burst() -> float:
        start = time.perf_counter()
        wait([function() for _ in range(burst_size)])
        return (time.perf_counter() - start) / burst_size

    def run_trial() -> float:
        seconds = [time_burst()]
        while sum(seconds) * burst_size < _SECONDS_PER_TRIAL:
            seconds.append(time_burst())
        return statistics.median(seconds)

    time_burst()
    time_burst()
    return run_trial


def serve_trials(build_job: Callable[[WorkerSpec], Job]) -> None:
    """Runs a worker's main loop, with one trial for each line of stdin."""
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # redirects the workload's stdout to the log
    fields = json.loads(sys.argv[1])
    case = Case(**fields["case"] | {"image_size": tuple(fields["case"]["image_size"])})
    job = build_job(WorkerSpec(**fields | {"case": case}))
    print(json.dumps({"scores": list(map(float, job.scores))}), file=responses)
    for _ in sys.stdin:
        print(
            json.dumps({"seconds": job.run_trial(), "peak_gb": _get_peak_memory_gb()}),
            file=responses,
        )


def _get_peak_memory_gb() -> float:
    """Returns this process's peak RSS, without its children, such as PyTorch's compilers."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9, 2)
