"""Times each model against its PyTorch reference in interleaved trials, or times the public API.

python -m benchmarks.run [--cases=paper-step-3x8,faces-files] [--modes=eager]
python -m benchmarks.run --cases=interfaces
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from benchmarks import cases, result_table, synthetic_images
from benchmarks.harness import JAX_MODE, BenchmarkWorker, WorkerPool, WorkerSpec, run_interleaved
from data_pipelines.errors import UserError
from data_pipelines.utils import files
from point_jax.cli import runner
from point_jax.runtime import devices

FLAGS = flags.FlagValues()
flags.DEFINE_list("cases", "twins", 'Prefixes of case names, or "twins" or "interfaces".', FLAGS)
flags.DEFINE_list(
    "modes",
    None,
    "PyTorch's modes, of eager, tuned and graphs. The default is eager and tuned on a CPU, and "
    "graphs on a GPU.",
    FLAGS,
)
flags.DEFINE_list(
    "pythons",
    [],
    "Python interpreters for the JAX worker, such as two with different JAX versions.",
    FLAGS,
)
flags.DEFINE_boolean(
    "together",
    True,
    "On a GPU, compile all cases concurrently, which needs 60 GB of its memory.",
    FLAGS,
)
flags.DEFINE_string("face_detector", None, "A local copy of YuNet's weights.", FLAGS)
flags.DEFINE_string("output", "runs/benchmark.json", "The JSON file for the results.", FLAGS)

_MODES = ("eager", "tuned", "graphs")
_MAX_SCORE_DIFFERENCE = 1e-3  # between JAX and PyTorch in float32, relative to the largest score
_JAX_INFO_SCRIPT = (
    "import jax, json; print(json.dumps([jax.__version__, jax.devices()[0].device_kind]))"
)
_TORCH_INFO_SCRIPT = """import json, torch
cpu = torch.backends.cpu.get_cpu_capability()
print(json.dumps([torch.__version__, torch.cuda.is_available(), cpu]))
"""

Row = dict[str, Any]


def main() -> None:
    # JAX and PyTorch share one GPU, so memory is allocated on demand.
    gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=gpu_id, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # Enables huge pages for both frameworks, since the system default varies.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    torch_version, on_gpu, cpu_capability = _run_json_script(sys.executable, _TORCH_INFO_SCRIPT)
    jax_versions = {}
    for python in FLAGS.pythons or [sys.executable]:
        jax_versions[python], device = _run_json_script(python, _JAX_INFO_SCRIPT)
        if (device != "cpu") != on_gpu:
            raise UserError("JAX and PyTorch see different devices; install both for the same one.")
    modes = FLAGS.modes or (["graphs"] if on_gpu else ["eager", "tuned"])
    if not set(modes) <= set(_MODES):
        raise UserError(f"--modes takes only {', '.join(_MODES)}.")
    comparison_cases = cases.get_comparison_cases(on_gpu)
    selected_cases = _select_cases(
        {"twins": comparison_cases, "interfaces": cases.get_interface_cases(on_gpu)}
    )
    hardware = {"device": device, "cpu": cpu_capability, "cores": os.cpu_count()}
    report: dict[str, Any] = {"hardware": hardware, "torch": torch_version, "rows": []}
    failures = []
    with tempfile.TemporaryDirectory() as work_directory, WorkerPool() as pool:
        os.environ["TFDS_DATA_DIR"] = work_directory
        _write_inputs(selected_cases.values(), Path(work_directory))
        specs = {
            name: WorkerSpec(case, JAX_MODE, "auto", work_directory, FLAGS.face_detector)
            for name, case in selected_cases.items()
        }
        if on_gpu and FLAGS.together:
            variants = [(JAX_MODE, python) for python in jax_versions] + [
                (mode, sys.executable) for mode in modes
            ]
            pool.start_workers(
                (dataclasses.replace(spec, mode=mode, dtype="bfloat16"), python)
                for name, spec in specs.items()
                for mode, python in variants
                if name in comparison_cases
            )
        for name, spec in specs.items():
            rows = _compare_with_torch(pool, spec, modes, jax_versions, on_gpu)
            try:
                for row in (
                    rows if name in comparison_cases else _time_jax_only(pool, spec, jax_versions)
                ):
                    report["rows"].append({"case": name} | row)
                    files.write_json(Path(FLAGS.output), report)
                    print(
                        *result_table.format_cells(report["rows"][-1]), sep=" | ", file=sys.stderr
                    )
            except UserError as error:  # such as weights that cannot be downloaded
                failures.append(f"{name}: {error}")
    print(result_table.format_table(report["rows"]))
    if failures:
        raise UserError("\n".join(failures))


def _write_inputs(selected_cases: Collection[cases.Case], work_directory: Path) -> None:
    """Writes the models and images that the JAX and PyTorch workers read."""
    for model in {case.model for case in selected_cases if not case.is_shipped}:
        save_arguments = [
            "-m",
            "benchmarks.workloads",
            cases.CONFIG_NAMES[model],
            str(work_directory / model),
        ]
        subprocess.run(
            [sys.executable, *save_arguments], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
        )
    for case in selected_cases:
        synthetic_images.write_portraits_image(case, work_directory)


def _compare_with_torch(
    pool: WorkerPool,
    spec: WorkerSpec,
    modes: Sequence[str],
    jax_versions: dict[str, str],
    on_gpu: bool,
) -> Iterator[Row]:
    """Times JAX against PyTorch's fastest mode, in each dtype that suits the device."""
    has_bfloat16 = spec.case.kind != "step" and devices.has_cpu_bfloat16()
    dtypes = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    with contextlib.ExitStack() as stack:
        torch_workers = []
        for dtype in ["bfloat16"] if on_gpu else dtypes:
            spec = dataclasses.replace(spec, dtype=dtype)
            torch_workers.append(
                stack.enter_context(contextlib.closing(_select_fastest_worker(pool, spec, modes)))
            )
            for python, version in jax_versions.items():
                with contextlib.closing(pool.acquire_worker(spec, python)) as jax_worker:
                    difference = _compute_score_difference(jax_worker, torch_workers[0])
                    jax_result, *torch_results = run_interleaved([jax_worker, *torch_workers])
                yield {
                    "jax": version,
                    "ours": jax_result,
                    "twins": torch_results,
                    "difference": difference,
                }


def _time_jax_only(
    pool: WorkerPool, spec: WorkerSpec, jax_versions: dict[str, str]
) -> Iterator[Row]:
    for python, version in jax_versions.items():
        with contextlib.closing(pool.acquire_worker(spec, python)) as jax_worker:
            yield {"jax": version, "ours": run_interleaved([jax_worker])[0], "twins": []}


def _select_fastest_worker(
    pool: WorkerPool, spec: WorkerSpec, modes: Sequence[str]
) -> BenchmarkWorker:
    best = pool.acquire_worker(dataclasses.replace(spec, mode=modes[0]))
    for mode in modes[1:]:
        pair = [best, pool.acquire_worker(dataclasses.replace(spec, mode=mode))]
        seconds = np.min([[worker.run_trial() for worker in pair] for _ in range(2)], axis=0)
        best = pair.pop(seconds.argmin())
        pair[0].close()
    return best


def _compute_score_difference(
    jax_worker: BenchmarkWorker, torch_worker: BenchmarkWorker
) -> float | None:
    """Returns the maximum relative difference. Raises `UserError` if float32 scores disagree."""
    if not jax_worker.scores:
        return None
    difference = np.inf
    if len(jax_worker.scores) == len(torch_worker.scores):
        difference = (
            np.abs(np.subtract(jax_worker.scores, torch_worker.scores)).max()
            / np.abs(torch_worker.scores).max()
        )
    if jax_worker.spec.dtype == "float32" and not difference <= _MAX_SCORE_DIFFERENCE:
        raise UserError(
            f"JAX's scores are {jax_worker.scores}, but PyTorch's are {torch_worker.scores}."
        )
    return float(difference)


def _select_cases(groups: dict[str, dict[str, cases.Case]]) -> dict[str, cases.Case]:
    all_cases = {name: case for group in groups.values() for name, case in group.items()}
    selected_cases: dict[str, cases.Case] = {}
    for prefix in FLAGS.cases:
        matches = groups.get(prefix) or {
            name: all_cases[name] for name in all_cases if name.startswith(prefix)
        }
        if not matches:
            raise UserError(f"--cases has no {prefix} here; choose from {', '.join(all_cases)}.")
        selected_cases |= matches
    return selected_cases


def _run_json_script(python: str, script: str) -> Any:
    return json.loads(subprocess.check_output([python, "-c", script]).splitlines()[-1])


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
