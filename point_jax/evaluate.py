"""Scores a model, or a file of predictions, with the papers' metric.

point-jax evaluate --model=runs/ncaa --data=DIR --split=test --output=scores.json
"""

from absl import flags

from data_pipelines.errors import UserError
from point_jax import metrics
from point_jax.cli import ranking_flags, runner
from point_jax.cli.config_flags import ConfigFlags
from point_jax.config import READING_SETTINGS

FLAGS = flags.FlagValues()
flags.DEFINE_string("model", None, runner.MODEL_HELP, FLAGS)
flags.DEFINE_string(
    "predictions", None, "Instead of --model, a file with a JSON line per image.", FLAGS
)
flags.DEFINE_string("data", None, runner.DATA_HELP, FLAGS)
flags.DEFINE_enum("split", "test", ["train", "val", "test"], "The split to score.", FLAGS)
flags.DEFINE_string("output", None, "A JSON file for the full results.", FLAGS)
flags.DEFINE_boolean(
    "detect",
    False,
    "Rank the people whom the model's detector finds, not the annotated ones.",
    FLAGS,
)
flags.DEFINE_multi_string("detector", [], f"{runner.DETECTOR_HELP} It implies --detect.", FLAGS)
CONFIG = ConfigFlags(FLAGS, READING_SETTINGS)
ranking_flags.define_dtype_flag(FLAGS)
runner.define_job_flags(FLAGS)


def main() -> None:
    if bool(FLAGS.model) == bool(FLAGS.predictions):
        raise UserError("This command needs either --model or --predictions, and not both.")

    from point_jax.scoring import evaluator  # late, as it imports JAX
    from point_jax.store.loading import get_reading_config

    config = CONFIG.build_config(lambda: get_reading_config(FLAGS.model))
    CONFIG.reject_unused_for_data(FLAGS.data, config)
    results = evaluator.evaluate(**runner.get_command_arguments(FLAGS) | {"config": config})
    print(metrics.format_summary(results))


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["data"])
