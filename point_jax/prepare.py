"""Validates and prepares a dataset, as training would, and prints a summary.

point-jax prepare --data=labels.csv
"""

from absl import flags

from point_jax.cli import runner
from point_jax.cli.config_flags import ConfigFlags
from point_jax.config import READING_SETTINGS

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", None, runner.DATA_HELP, FLAGS)
CONFIG = ConfigFlags(FLAGS, READING_SETTINGS)


def main() -> None:
    config = CONFIG.build_config()
    CONFIG.reject_unused_for_data(FLAGS.data, config)

    from data_pipelines.datasets.opening import open_dataset  # late, as it imports TFDS

    print(open_dataset(FLAGS.data, config.data, quiet=True).format_summary())


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["data"])
