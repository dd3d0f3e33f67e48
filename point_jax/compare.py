"""Fits PersonRank and the baselines, and scores them alongside trained models.

point-jax compare --data=DIR --model=runs/ncaa --output=runs/comparison
"""

from absl import flags

from data_pipelines.utils import files
from point_jax.cli import runner
from point_jax.cli.config_flags import ConfigFlags
from point_jax.config import READING_SETTINGS

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", None, runner.DATA_HELP, FLAGS)
flags.DEFINE_multi_string("model", [], "A trained model to score as well.", FLAGS)
flags.DEFINE_list(
    "methods", "all", "The methods to fit and score, such as max_scale,personrank.", FLAGS
)
flags.DEFINE_string("output", "runs/comparison", "The directory for the results.", FLAGS)
flags.DEFINE_multi_string("detector", [], runner.DETECTOR_HELP, FLAGS)
CONFIG = ConfigFlags(FLAGS, (*READING_SETTINGS, "personrank", "eval"))


def main() -> None:
    from point_jax.experiments import comparison, methods  # late, as they import JAX

    method_names = None if FLAGS.methods == ["all"] else FLAGS.methods
    config = CONFIG.build_config(lambda: comparison.get_default_config(FLAGS.data, FLAGS.model))
    config.data.path = FLAGS.data
    selected = methods.list_baselines() if method_names is None else method_names
    CONFIG.reject_unused(methods.find_settings_unused_by(selected))
    CONFIG.reject_unused_for_data(FLAGS.data, config)
    directory = files.resolve_output_path(FLAGS.output)
    chunk = CONFIG.get_overrides().get("eval.chunk")
    table = comparison.compare_methods(
        config, directory, FLAGS.model, method_names, chunk, FLAGS.detector
    )
    print(table)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["data"])
