"""Times PersonRank: its iteration against networkx and NumPy, and the method end to end.

python -m benchmarks.personrank
"""

import os
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import networkx
import numpy as np
from absl import flags

from benchmarks.cases import Case
from benchmarks.harness import make_trial
from benchmarks.synthetic_images import generate_boxes, write_ncaa_dataset, write_noise_image
from data_pipelines.datasets.opening import open_dataset
from point_jax.cli import runner
from point_jax.config import default_config, overridden
from point_jax.detectors.factory import DisabledDetectorFactory
from point_jax.experiments import markdown
from point_jax.rankers.fitted.dataset import FeatureDataset
from point_jax.rankers.personrank.iteration import TOLERANCE, Graph, run_power_iteration
from point_jax.rankers.personrank.ranker import PersonRank

FLAGS = flags.FlagValues()
flags.DEFINE_integer(
    "graphs", 10_000, "The number of graphs, of 4 to 50 people each.", flag_values=FLAGS
)
flags.DEFINE_list(
    "photos", "8x8,1x50,1x1000", "End-to-end cases, as image count x person count.", FLAGS
)

_ALPHA = 0.85


def benchmark_iteration(graph_count: int) -> str:
    """Returns a table of timings. networkx's excludes conversion; the others include batching."""
    rng = np.random.default_rng(0)
    graphs = [
        Graph(np.exp(rng.normal(size=(size, size)))) for size in rng.integers(4, 51, graph_count)
    ]
    networkx_graphs = [
        networkx.from_numpy_array(graph.messages, create_using=networkx.DiGraph) for graph in graphs
    ]
    solvers: dict[str, Callable[[], list[Any]]] = {
        "networkx.pagerank": lambda: [
            # networkx's tolerance is per node.
            list(networkx.pagerank(graph, _ALPHA, tol=TOLERANCE / len(graph)).values())
            for graph in networkx_graphs
        ],
        "numpy.linalg.solve, batched by size": lambda: _solve_linear_systems(graphs),
        "ours": lambda: run_power_iteration(graphs, _ALPHA),
    }
    exact = np.concatenate(_solve_linear_systems(graphs))
    seconds = {name: make_trial(solve)() for name, solve in solvers.items()}
    rows = [
        [
            name,
            1000 * seconds[name],
            f"{seconds['networkx.pagerank'] / seconds[name]:.0f}×",
            f"{np.abs(np.concatenate(solve()) - exact).max():.0e}",
        ]
        for name, solve in solvers.items()
    ]
    return markdown.format_table(
        [f"{graph_count} graphs", "ms", "Against networkx", "Largest error"], rows
    )


def _solve_linear_systems(graphs: Sequence[Graph]) -> list[np.ndarray]:
    sizes = np.array([len(graph.messages) for graph in graphs])
    solutions: dict[int, np.ndarray] = {}
    for size in np.unique(sizes):
        indices = np.flatnonzero(sizes == size).tolist()
        messages = np.stack([graphs[index].messages for index in indices])
        system = np.eye(size) - _ALPHA * (messages / messages.sum(axis=2, keepdims=True)).mT
        solutions.update(
            zip(indices, np.linalg.solve(system, np.full(size, (1 - _ALPHA) / size)), strict=True)
        )
    return [solutions[index] for index in range(len(graphs))]


def benchmark_end_to_end(cases: Sequence[Case], work_directory: Path) -> str:
    """Returns a table of timings with the paper's settings. Random weights do not affect them."""
    config = overridden(default_config(), {"personrank.weights": "random"})
    dataset = open_dataset(write_ncaa_dataset(Case("fit"), work_directory, {"train": 3, "val": 1}))
    feature_dataset = FeatureDataset(
        dataset, config, config.personrank.cues, (), DisabledDetectorFactory()
    )
    ranker = feature_dataset.fit_ranker(PersonRank, config)
    rows = []
    for case in cases:
        inputs = [
            (write_noise_image(case, work_directory), generate_boxes(case))
        ] * case.image_count
        list(ranker.rank_many([(inputs[0][0], inputs[0][1][:64])] * case.image_count))  # compiles
        start = time.perf_counter()
        list(ranker.rank_many(inputs))
        seconds = time.perf_counter() - start
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        rows.append([case.person_count, f"{case.image_count / seconds:.3g}", peak_gb])
    return markdown.format_table(["People a photo", "Images a second", "Peak memory, GB"], rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["TFDS_DATA_DIR"] = work_directory
        cases = [Case("personrank", "", *map(int, text.split("x"))) for text in FLAGS.photos]  # type: ignore[arg-type]
        if cases:  # first, as networkx's graphs take gigabytes
            print(benchmark_end_to_end(cases, Path(work_directory)), flush=True)
    print(benchmark_iteration(FLAGS.graphs))


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
