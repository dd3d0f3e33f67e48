"""Compares methods on synthetic clips in which the key actor's motion determines the event.

python -m benchmarks.key_actor

The backbone is the demo's, which is tiny and has random weights.
"""

import tempfile
from pathlib import Path

from absl import flags

from benchmarks.synthetic_clips import write_clips
from point_jax.cli import runner
from point_jax.config import overridden
from point_jax.configs import read_config
from point_jax.experiments.comparison import compare_methods

FLAGS = flags.FlagValues()
flags.DEFINE_integer("clips", 400, "The number of training clips to generate.", flag_values=FLAGS)
flags.DEFINE_integer("seed", 0, "The seed of the clips.", flag_values=FLAGS)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        clip_counts = {"train": FLAGS.clips, "val": 50, "test": 100}
        labels_path = write_clips(work_directory / "clips", clip_counts, FLAGS.seed)
        config = overridden(read_config("demo"), {"data.path": str(labels_path)})
        report = compare_methods(
            config, work_directory / "results", methods=["most_center", "ramanathan"]
        )
    print(report.partition("\n## ")[0])


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__)
