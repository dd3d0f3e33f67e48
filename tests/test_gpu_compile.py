"""Tests ahead-of-time compilation for H100s, and the HLO cost model."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import write_tiny_config

from benchmarks import hlo_cost

pytestmark = pytest.mark.slow


HAS_COMPILER = sys.version_info >= (3, 12) and importlib.util.find_spec("jax_cuda13_plugin")
HLO = """
%product (a: bf16[1000,2000], b: bf16[2000,4000]) -> bf16[1000,4000] {
  %a = bf16[1000,2000]{1,0} parameter(0)
  %b = bf16[2000,4000]{1,0} parameter(1)
  ROOT %c = bf16[1000,4000]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
ENTRY %main (x: bf16[1000,2000], w: bf16[2000,4000], m: pred[3000]) -> pred[3000] {
  %x = bf16[1000,2000]{1,0} parameter(0)
  %w = bf16[2000,4000]{1,0} parameter(1)
  %m = pred[3000]{0} parameter(2)
  %y = bf16[1000,4000]{1,0} fusion(%x, %w), kind=kCustom, calls=%product
  %flat = bf16[4000000]{0} bitcast(%y)
  ROOT %sum = pred[3000]{0} all-reduce(%m), to_apply=%or
}
"""


def run_gpu_compile(*flags):
    command = [sys.executable, "-m", "benchmarks.gpu_compile", *map(str, flags)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_list_kernels_estimates_maximum_of_memory_and_compute_time():
    product, all_reduce = hlo_cost.list_kernels(HLO)
    assert product[1:] == (28_000_000, pytest.approx(16e9 / 800e12), False)
    assert all_reduce[1:] == (6000, pytest.approx(6000 / 3e12), True)


@pytest.mark.skipif(not HAS_COMPILER, reason="gpu_compile needs Python 3.12 and the cuda13 extra")
def test_gpu_compile_reports_each_program_for_two_gpus(tmp_path):
    values = {"features": "tokens", "trunk": "dinov2_small", "trunk_width": 8, "dtype": "auto"}
    config = write_tiny_config(tmp_path, {f"model.{name}": value for name, value in values.items()})
    output = tmp_path / "figures.json"
    process = run_gpu_compile(f"--config={config}", "--devices=2", f"--output={output}")
    assert process.returncode == 0, process.stderr
    report = json.loads(output.read_text())
    assert list(report) == ["train_step", "encode", "relate"]
    for program in report.values():
        keys = ("kernel_count", "bytes_moved", "roofline_seconds", "memory_bytes")
        assert all(program[key] > 0 for key in keys)
    assert report["train_step"]["all_reduce_count"] > 0 == report["encode"]["all_reduce_count"]
    assert "whose matrices are 16×6×5×5. Lowered as a GPU runs it, it writes none" in process.stdout
    assert "Each program fits" in process.stdout


@pytest.mark.skipif(not HAS_COMPILER, reason="gpu_compile needs Python 3.12 and the cuda13 extra")
def test_gpu_compile_reports_batch_that_does_not_fit(tmp_path):
    flags = ["--config.train.batch_size=20000", "--programs=train_step", "--memory_gb=1"]
    process = run_gpu_compile(f"--config={write_tiny_config(tmp_path, {})}", *flags)
    assert "train_step does not fit" in process.stdout, process.stderr


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="a plugin is installed")
def test_gpu_compile_without_plugin_names_install_command():
    process = run_gpu_compile("--config=demo")
    assert process.returncode == 1
    assert 'pip install ".[cuda13]"' in process.stderr
    assert "Traceback" not in process.stderr
