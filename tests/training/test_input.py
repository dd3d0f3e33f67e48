"""Tests the default number of input workers, and the measurement of input wait time."""

import shutil
import sys
from types import SimpleNamespace

import jax
import joblib
import pytest
from helpers import load_jsonl

from data_pipelines.datasets import workers
from point_jax.config import overridden
from point_jax.training import input_wait, loop, monitor
from point_jax.training.logs import MetricsWriter
from point_jax.training.run import train
from point_jax.training.step import StepMetrics

pytestmark = pytest.mark.slow


MB = 10**6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
@pytest.mark.parametrize(
    ("core_count", "process_count", "shared_mb", "has_guard", "expected"),
    [
        (8, 1, 9000, True, 6),
        (96, 1, 9000, True, 16),
        (96, 8, 90000, True, 10),
        (2, 1, 9000, True, 0),
        (16, 1, 500, True, 4),
        (16, 1, 64, True, 0),
        (16, 1, 9000, False, 0),
    ],
)
def test_choose_worker_count_respects_cores_shared_memory_and_main_guard(
    core_count, process_count, shared_mb, has_guard, expected, monkeypatch, tmp_path
):
    script = tmp_path / "script.py"
    script.write_text("if __name__ == '__main__':\n    main()" if has_guard else "main()")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))
    monkeypatch.setattr(joblib, "cpu_count", lambda: core_count)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=shared_mb * MB))
    assert workers.choose_worker_count(40 * MB, process_count) == expected


@pytest.mark.parametrize(
    ("platform", "setting", "expected"), [("cpu", None, 0), ("tpu", None, 5), ("tpu", 0, 0)]
)
def test_train_uses_worker_processes_by_default_only_on_accelerators(
    platform, setting, expected, run_config, monkeypatch, tmp_path
):
    def report_worker_count(batches, worker_count, finish):
        raise InterruptedError(f"{worker_count} workers")

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(loop, "choose_worker_count", lambda *_: 5)
    monkeypatch.setattr(loop, "prefetch_batches", report_worker_count)
    with pytest.raises(InterruptedError, match=f"^{expected} workers"):
        train(overridden(run_config, {"data.workers": setting}), tmp_path)


@pytest.mark.parametrize(("batch_seconds", "expected"), [(1, 0), (3, 0), (12, 0.75)])
def test_input_wait_counts_only_idle_device_time(
    batch_seconds, expected, run_config, monkeypatch, tmp_path, capsys
):
    """On a simulated clock, each step takes 3 s and overlaps with loading the next batch."""
    clock = SimpleNamespace(now=1.0)
    clock.perf_counter = lambda: clock.now
    for module in (monitor, input_wait):
        monkeypatch.setattr(module, "time", clock)

    class FakeFlag:
        def block_until_ready(self):
            clock.now += 3

    def generate_batches():
        for step in range(5):
            clock.now = max(clock.now, 1 + step * batch_seconds)
            yield step

    with monitor.Monitor(
        MetricsWriter(tmp_path, 0), run_config.train, 0, 5, worker_count=2
    ) as tracker:
        for _ in tracker.time_batches(generate_batches()):
            tracker.record_step(StepMetrics(1.0, 1.0, 1.0, FakeFlag()))
            tracker._pending[0][1].result()
            tracker.wait_for_metrics()
            tracker.log_metrics()
    waits = [line["input_wait"] for line in load_jsonl(tmp_path / "metrics.jsonl")]
    assert waits == pytest.approx([0, *[expected] * 4])
    expected_warning = "waited for input 75% of the time, with 2 workers"
    assert capsys.readouterr().err.count(expected_warning) == bool(expected)
