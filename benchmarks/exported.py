"""Exports models, and times the exports against point_jax, from decoded pixels to scores.

python -m benchmarks.exported --models=faces,fast,ncaa

Each name is a shipped model, or else a config, whose model gets random weights.
"""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from absl import flags

from benchmarks.workloads import save_model
from data_pipelines import images
from data_pipelines.datasets.synthetic import generate_scene
from data_pipelines.images.resize import resize_image
from point_jax.cli import runner
from point_jax.experiments import markdown
from point_jax.exporting import portable
from point_jax.exporting.program import create_program
from point_jax.rankers.point import PointRanker
from point_jax.store import shipped
from point_jax.store.loading import load_ranker

FLAGS = flags.FlagValues()
flags.DEFINE_list("models", ["bodies", "faces", "fast", "ncaa"], "The models to export.", FLAGS)
flags.DEFINE_list("formats", list(portable.SERIALIZERS), "The formats to time.", FLAGS)
flags.DEFINE_integer("turns", 7, "The number of timed calls for each format.", flag_values=FLAGS)

_IMAGE_SIZE, _PERSON_COUNT = (640, 480), 8


def main() -> None:
    rows = []
    for name in FLAGS.models:
        with tempfile.TemporaryDirectory() as model_directory:
            is_shipped = name in shipped.NAMES.values()
            if not is_shipped:
                save_model(name, Path(model_directory))
            ranker = load_ranker(name if is_shipped else model_directory, dtype="float32")
        rows += [[name, *row] for row in _benchmark_exports(cast(PointRanker, ranker))]
    print(markdown.format_table(["Model", "Run by", "MB", "Largest difference", "ms"], rows))


def _benchmark_exports(ranker: PointRanker) -> list[list[Any]]:
    pixels = resize_image(images.decode_image(generate_scene("val", 0)), *_IMAGE_SIZE)
    corners = np.random.default_rng(0).integers(0, 350, (_PERSON_COUNT, 2))
    boxes = np.hstack([corners, corners + np.array([80.0, 120])])
    program = create_program(ranker)

    def compute_scores(run: portable.Runner) -> np.ndarray:
        return np.asarray(run(program.prepare_inputs(pixels, boxes))["scores"])

    calls: dict[str, Callable[[], Any]] = {"point_jax": lambda: ranker.rank(pixels, boxes).scores}
    summary_cells: dict[str, list[Any]] = {"point_jax": [None, None]}
    for name in FLAGS.formats:
        content, run = portable.SERIALIZERS[name](program)
        calls[name] = functools.partial(compute_scores, run)
        difference = np.abs(calls[name]() - calls["point_jax"]()).max()
        difference = max(difference, portable.verify_export(program, run))
        summary_cells[name] = [round(len(content) / 1e6), f"{difference:.0e}"]

    timings: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(FLAGS.turns):
        for name, call in calls.items():
            time.sleep(0.3)  # lets the previous runtime's threads stop spinning
            start = time.perf_counter()
            call()
            timings[name].append(1000 * (time.perf_counter() - start))
    return [
        [
            name,
            *summary_cells[name],
            f"{statistics.median(milliseconds):.0f} "
            f"({min(milliseconds):.0f}–{max(milliseconds):.0f})",
        ]
        for name, milliseconds in timings.items()
    ]


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
