"""Trains POINT and scores it on the test split.

point-jax train --config=configs/ncaa.py --config.data.path=DIR

Running the same command again resumes the run.
"""

from pathlib import Path

from absl import flags

from data_pipelines.utils import files
from point_jax import metrics
from point_jax.cli import runner
from point_jax.cli.config_flags import ConfigFlags
from point_jax.config import get_method_sections

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "workdir", None, "The run's directory. The default is runs/<config name>.", FLAGS
)
CONFIG = ConfigFlags(FLAGS, get_method_sections("point"))
runner.define_job_flags(FLAGS)


def main() -> None:
    config = CONFIG.build_config()
    CONFIG.reject_unused_for_data(config.data.path, config)
    workdir = files.resolve_output_path(FLAGS.workdir or Path("runs", Path(FLAGS.config).stem))

    # Imported late, as they import JAX.
    from point_jax.training.fine_tuning import find_unused_for_fine_tuning
    from point_jax.training.run import train

    CONFIG.reject_unused(find_unused_for_fine_tuning(config, workdir))
    results = train(config, workdir)
    if "parent" in results:
        print(metrics.format_parent_comparison(results["parent"]))
    print(metrics.format_summary(results))


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["config"])
