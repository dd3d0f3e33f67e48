"""Times the commands end to end, at a base input size and at ten times that size.

python -m benchmarks.commands [--cases=predict,prepare]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from benchmarks.cases import LARGE_IMAGE_SIZE, Case
from benchmarks.synthetic_images import (
    write_csv_dataset,
    write_ncaa_dataset,
    write_portraits_directory,
)
from data_pipelines.errors import UserError
from point_jax.cli import runner
from point_jax.experiments import markdown
from point_jax.store import shipped

# Each case has the model, the image size, extra flags, and the base image count.
_PREDICT_CASES = {
    "predict": ("fast", Case("predict"), ["--boxes={data}"], 30),
    "predict-24mp": ("fast", Case("predict", image_size=LARGE_IMAGE_SIZE), ["--boxes={data}"], 10),
    "predict-report": ("fast", Case("predict"), ["--boxes={data}", "--report={data}-report"], 30),
    "bodies": ("bodies", Case("predict"), ["--report={data}-report"], 5),
    "faces": ("faces", Case("predict"), ["--report={data}-report"], 5),
    "bodies-mixed": ("bodies", Case("predict"), [], 12),
    "faces-mixed": ("faces", Case("predict"), [], 12),
    "faces-24mp": (
        "faces",
        Case("predict", image_size=LARGE_IMAGE_SIZE),
        ["--report={data}-report"],
        5,
    ),
    "predict-tiny-model": ("demo", Case("predict"), ["--boxes={data}"], 1000),
    "predict-tiny-model-report": (
        "demo",
        Case("predict"),
        ["--boxes={data}", "--report={data}-report"],
        1000,
    ),
}
# A rule ranks these, so that the times are those of the outputs.
_OUTPUT_FLAGS = {
    "lines": [],
    "one-size": ["--crops={data}-crops", "--size=1200x630"],
    "five-sizes": ["--crops={data}-crops", "--size=1200x630,1080x1080,1080x1350,640x360,400x400"],
    "xmp": ["--xmp={data}-xmp", "--aspect=1:1,16:9", "--overrides={data}/boxes.csv"],
}
_PREDICT_CASES |= {
    f"{name}-24mp": (
        "max_scale",
        Case("predict", image_size=LARGE_IMAGE_SIZE),
        ["--boxes={data}", *flags],
        50,
    )
    for name, flags in _OUTPUT_FLAGS.items()
}
_MIXED_SIZE_CASES = [
    Case("predict", image_size=(600 + 97 * index, 1400 - 83 * index)) for index in range(12)
]
_SAVE_TORCH_CHECKPOINT_SCRIPT = """import sys, torch, benchmarks.torch_reference.paper as paper
state = paper.PaperReferenceModel(4, int(sys.argv[1])).state_dict()
torch.save(state, sys.argv[2], _use_new_zipfile_serialization=False)
"""
# A child inherits its parent's peak RSS, so the command runs under a small intermediate process.
_PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_CASE_NAMES = [*_PREDICT_CASES, "prepare", "evaluate", "compare", "convert"]

FLAGS = flags.FlagValues()
flags.DEFINE_list("cases", ",".join(_CASE_NAMES), "The cases to time.", FLAGS)
flags.DEFINE_string(
    "keep", None, "A new working directory, which is not deleted afterwards.", FLAGS
)
flags.DEFINE_string("face_detector", None, "A local copy of YuNet's weights.", FLAGS)


def time_command(command: str, *arguments: str) -> tuple[float, float]:
    """Runs `command` in a subprocess. Returns its wall time in seconds and its peak RSS in GB."""
    command_line = [sys.executable, "-m", f"point_jax.{command}", *arguments]
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *command_line],
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise UserError(f"{' '.join(command_line)} failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start, int(process.stdout.split()[-1]) * 1024 / 1e9


def measure_case(name: str, factor: int, work_directory: Path) -> tuple[int, float, float]:
    """Returns the input size, the seconds and the peak RSS. A `factor` of 0 warms the caches."""
    output_flag = f"--output={work_directory / f'{name}-{factor}'}"
    if name == "convert":  # the size is N_r
        checkpoint_path, module_count = work_directory / "authors.pkl", max(factor, 1)
        subprocess.run(
            [
                sys.executable,
                "-c",
                _SAVE_TORCH_CHECKPOINT_SCRIPT,
                str(module_count),
                checkpoint_path,
            ],
            check=True,
        )
        return module_count, *time_command(
            "convert", f"--checkpoint={checkpoint_path}", "--box_kind=face", output_flag
        )
    if name == "prepare":
        image_count = max(1000 * factor, 20)
        return image_count, *time_command(
            "prepare", f"--data={write_csv_dataset(Case(name), work_directory, image_count)}"
        )
    if name in ("evaluate", "compare"):
        image_count = 12 * max(factor, 1)
        split_sizes = dict.fromkeys(("train", "val", "test"), image_count // 3)
        data = f"--data={write_ncaa_dataset(Case(name), work_directory, split_sizes)}"
        if name == "evaluate":
            return image_count // 3, *time_command(
                name, data, f"--model={_save_random_model('fast', work_directory)}"
            )
        return image_count, *time_command(name, data, output_flag)
    model, case, extra_flags, image_count = _PREDICT_CASES[name]
    image_count = image_count * factor or min(
        image_count, 30 if case.image_size != LARGE_IMAGE_SIZE else 2
    )
    if model in shipped.NAMES.values():
        data = write_portraits_directory(
            _MIXED_SIZE_CASES if "mixed" in name else [case],
            work_directory / name / str(factor),
            image_count,
        )
    else:
        data = write_csv_dataset(case, work_directory / name / str(factor), image_count)
        model = model if model == "max_scale" else _save_random_model(model, work_directory)
    extra_flags = [flag.format(data=data) for flag in extra_flags]
    if model == "faces" and FLAGS.face_detector:
        extra_flags.append(f"--detector={FLAGS.face_detector}")
    return image_count, *time_command(
        "predict", f"--model={model}", output_flag, *extra_flags, data
    )


def _save_random_model(config_name: str, work_directory: Path) -> str:
    """Saves a model with random weights in a subprocess, so that this process claims no GPU."""
    model_directory = work_directory / config_name
    if not model_directory.exists():
        subprocess.run(
            [sys.executable, "-m", "benchmarks.workloads", config_name, model_directory], check=True
        )
    return str(model_directory)


def main() -> None:
    if unknown := set(FLAGS.cases) - set(_CASE_NAMES):
        raise UserError(f"--cases has no {min(unknown)}; choose from {', '.join(_CASE_NAMES)}.")
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(FLAGS.keep or temporary_directory)
        os.environ.update(TFDS_DATA_DIR=str(work_directory), XLA_PYTHON_CLIENT_PREALLOCATE="false")
        for name in FLAGS.cases:
            _, small, large = (measure_case(name, factor, work_directory) for factor in (0, 1, 10))
            marginal_ms = 1000 * (large[1] - small[1]) / (large[0] - small[0])
            cells = (
                f"{size}: {seconds:.1f} s, {peak_gb:.2f} GB"
                for size, seconds, peak_gb in (small, large)
            )
            rows.append([name, *cells, marginal_ms])
            print(rows[-1], file=sys.stderr)
    print(markdown.format_table(["Case", "Small", "Ten times", "ms for each further one"], rows))


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
