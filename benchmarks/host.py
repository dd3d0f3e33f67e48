"""Measures the host's CPU time per image, with the networks stubbed out.

python -m benchmarks.host [--photos=512] [--models=bodies,faces] [--face_detector=FILE]

The stubs return immediately, and use an H100's batch sizes. The main thread is the serial stage, so
its time bounds the throughput of an accelerator, regardless of the core count.
"""

import contextlib
import functools
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from absl import flags

import point_jax
from benchmarks import synthetic_images
from benchmarks.cases import Case
from data_pipelines.inputs import Slots
from point_jax.cli import runner
from point_jax.detectors import detr
from point_jax.models.point import Point
from point_jax.predicting.run import predict
from point_jax.rankers import point, point_programs
from point_jax.runtime import devices

FLAGS = flags.FlagValues()
flags.DEFINE_integer("photos", 512, "The number of 768×512 JPEG files in each run.", 1, None, FLAGS)
flags.DEFINE_integer("runs", 3, "The number of runs for each median.", 1, None, FLAGS)
flags.DEFINE_list("models", ["bodies"], "The shipped models to time.", FLAGS)
flags.DEFINE_list("cases", None, "The cases to time. The default is all.", FLAGS)
flags.DEFINE_string("face_detector", None, "A local copy of YuNet's weights.", FLAGS)

_BATCH_SIZE, _PERSON_COUNT = 32, 8
# Each case of `predict`, with its output flag and that flag's file name.
_OUTPUTS = {
    "jsonl": ("output", "ranked.jsonl"),
    "csv": ("output", "ranked.csv"),
    "crops": ("crops", "crops"),
    "report": ("report", "report"),
}


def main() -> None:
    print("| Model | Case | Main thread, ms a photo | All threads, ms a photo |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work_directory, stub_networks():
        case = Case("rank_many", image_size=(768, 512))
        directory = Path(
            synthetic_images.write_portraits_directory([case], Path(work_directory), FLAGS.photos)
        )
        for model in FLAGS.models:
            detector = FLAGS.face_detector if model == "faces" else None
            ranker = point_jax.load(model, detector=detector)
            for name in FLAGS.cases or ["rank_many", *_OUTPUTS]:
                run = functools.partial(_run_case, name, ranker, directory, detector)
                run()  # warms up
                main_ms, total_ms = zip(*(_time_cpu(run) for _ in range(FLAGS.runs)), strict=True)
                cells = (
                    f"{statistics.median(ms) / FLAGS.photos:.2f}" for ms in (main_ms, total_ms)
                )
                print(f"| `{model}` | `{name}` | {' | '.join(cells)} |", flush=True)


def _run_case(name: str, ranker: point_jax.Ranker, directory: Path, detector: str | None) -> None:
    if name == "rank_many":
        for _ in ranker.rank_many((path, None) for path in directory.iterdir()):
            pass
        return
    flag, file_name = _OUTPUTS[name]
    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch("point_jax.store.loading.load_ranker", return_value=ranker),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        outputs: dict[str, Any] = {"output": f"{output_directory}/ranked.jsonl"}
        outputs[flag] = f"{output_directory}/{file_name}"
        summary = predict([str(directory)], detector=detector, **outputs)
    if summary.failed_count:
        raise RuntimeError(str(summary))


def _time_cpu(run: Callable[[], None]) -> tuple[float, float]:
    """Returns the CPU milliseconds of this thread, and of the process."""
    thread_start, process_start = time.thread_time(), time.process_time()
    run()
    return 1e3 * (time.thread_time() - thread_start), 1e3 * (time.process_time() - process_start)


@contextlib.contextmanager
def stub_networks() -> Iterator[None]:
    """Replaces DETR and POINT with constant results, and simulates an H100's batch size.

    Each stub still transfers its inputs to the device, and returns device arrays.
    """
    build_functions, build_model = point_programs.build_ranking_functions, point.build_model

    def build_stubs(model: Point, name: str | None) -> tuple[Callable[..., Any], ...]:
        _, encode, relate = build_functions(model, None)
        return lambda variables: variables, _stub_function(encode), _stub_function(relate)

    def build_gpu_model(settings: Any, _: str = "") -> Point:
        return build_model(settings, "gpu")

    with (
        mock.patch.object(devices, "choose_batch_size", return_value=_BATCH_SIZE),
        mock.patch.object(point, "build_model", build_gpu_model),
        mock.patch.object(point, "build_ranking_functions", build_stubs),
        mock.patch.object(detr, "_locate_weights", return_value=Path(__file__)),
        mock.patch.object(detr, "_load_network", return_value=_detect_fixed_people),
    ):
        yield


def _stub_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function whose results have the shapes of `function`'s, and random values."""
    rng, results = np.random.default_rng(0), {}

    def run_stub(variables: Any, *inputs: Slots | np.ndarray) -> Any:
        key = tuple(array.shape for array in jax.tree.leaves(jax.device_put(inputs)))
        if key not in results:
            shapes = jax.eval_shape(function, variables, *inputs)
            results[key] = jax.tree.map(lambda x: rng.random(x.shape, np.float32), shapes)
        return jax.device_put(results[key])

    return run_stub


def _detect_fixed_people(frames: jax.Array) -> jax.Array:
    """Returns DETR's 100 queries for each frame, of which the first few are confident."""
    queries = np.tile(np.array([0.5, 0.5, 0.1, 0.6, 0.01], np.float32), (*frames.shape[:2], 100, 1))
    queries[..., :_PERSON_COUNT, 0] = np.linspace(0.1, 0.9, _PERSON_COUNT)
    queries[..., :_PERSON_COUNT, 4] = 0.99
    return jax.device_put(queries)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
