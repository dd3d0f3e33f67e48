"""Tests the assignment of devices to processes, and the device summary."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from launch import local
from point_jax.configs import read_config
from point_jax.models.build import resolve_dtype
from point_jax.runtime import devices

pytestmark = pytest.mark.slow


JOIN_CLUSTER_SCRIPT = """
import sys, jax
from point_jax.runtime import compilation_cache, distributed
distributed.initialize_job(sys.argv[1], 3, int(sys.argv[2]))
compilation_cache.enable_cache()
print(jax.config.read("jax_cuda_visible_devices"), jax.config.jax_compilation_cache_dir)
"""
NCCL_ERROR_SCRIPT = """
from absl import flags
from point_jax.cli import runner
def main():
    raise RuntimeError("NCCL operation failed: Duplicate GPU detected")
runner.define_job_flags(flag_values := flags.FlagValues())
runner.run_command(main, flag_values, "")
"""


def run_scripts(jobs):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", *arguments], env=environment, **pipes)
        for arguments, environment in jobs
    ]
    return [process.communicate(timeout=120) for process in processes]


def test_cluster_partitions_shared_gpus_and_disables_compilation_cache():
    address = f"127.0.0.1:{local.find_free_port()}"
    environment = {
        name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name
    }
    jobs = [
        (
            [JOIN_CLUSTER_SCRIPT, address, str(index)],
            environment | {"CUDA_VISIBLE_DEVICES": gpus, "JAX_PLATFORMS": "cpu"},
        )
        for index, gpus in enumerate(["0,1,2,3", "4,5", "0,1,2,3"])
    ]
    last_lines = [stdout.splitlines()[-1] for stdout, _ in run_scripts(jobs)]
    assert last_lines == ["0,1 None", "0,1 None", "2,3 None"]


def test_cli_prints_nccl_error():
    flags = [
        NCCL_ERROR_SCRIPT,
        f"--coordinator=127.0.0.1:{local.find_free_port()}",
        "--processes=2",
    ]
    jobs = [([*flags, f"--process_id={index}"], None) for index in range(2)]
    assert any("Duplicate GPU detected" in stderr for _, stderr in run_scripts(jobs))


@pytest.mark.parametrize(("batch_size", "idle_count"), [(3, 1), (4, 0), (5, 1), (7, 0), (1, 3)])
def test_device_summary_counts_idle_devices(batch_size, idle_count):
    text = devices.describe_devices(batch_size)
    assert text.startswith("Using 4 × cpu.")
    assert f"leaves {idle_count} of the 4 idle" in text if idle_count else "idle" not in text


@pytest.mark.parametrize(("chip_count", "batch_size"), [(16, 64), (64, 256), (256, 256)])
def test_pod_config_scales_batch_and_learning_rate_with_chip_count(
    chip_count, batch_size, monkeypatch
):
    monkeypatch.setattr(jax, "device_count", lambda: chip_count)
    config = read_config(Path("pod"))
    assert config.train.batch_size == batch_size
    assert config.train.learning_rate == pytest.approx(2e-3 * (batch_size / 3) ** 0.5)


@pytest.mark.parametrize(
    ("capability", "memory_gb", "dtype", "batch_size"),
    [
        pytest.param("7.0", 12, "float32", 8, id="V100"),
        pytest.param("7.5", 3, "float32", 4, id="small Turing"),
        pytest.param("8.6", 19, "bfloat16", 16, id="A10"),
        pytest.param("9.0", 64, "bfloat16", 32, id="H100"),
        pytest.param("12.0", 24, "bfloat16", 16, id="RTX 5090"),
        pytest.param("gfx90a", 48, "bfloat16", 32, id="MI250"),
    ],
)
def test_default_dtype_and_batch_size_follow_the_gpu(
    capability, memory_gb, dtype, batch_size, monkeypatch
):
    stats = {"bytes_limit": memory_gb * 10**9}
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability, memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert resolve_dtype("auto", "gpu") == dtype
    assert devices.choose_batch_size() == batch_size


def test_only_gpu_sharing_imports_private_jax_modules():
    root = Path(__file__).parents[2]
    sources = (*root.glob("point_jax/**/*.py"), *root.glob("data_pipelines/**/*.py"))
    assert [path.name for path in sources if "jax._src" in path.read_text()] == ["gpu_sharing.py"]
    code = "import sys, point_jax.train, point_jax.training.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "point_jax.runtime.distributed" in modules
    assert "point_jax.runtime.gpu_sharing" not in modules
