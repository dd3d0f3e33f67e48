"""Finds and ranks the people in images and videos, and writes a report, crops or a table.

point-jax predict photos/ --report=report
point-jax predict photos/ --crops=crops --aspect=9:16 --output=ranked.csv
point-jax predict photos/ --crops=crops --size=1200x630,400x400 --overrides=labels.csv
point-jax predict --model=M --boxes=FILE --output=F.jsonl FILE_OR_DIRECTORY...

Running the same command again resumes where it stopped.
"""

import sys

from absl import flags

from point_jax.cli import ranking_flags, runner
from point_jax.predicting.outputs.base import OUTPUTS

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "output", None, "The file to write: a .csv, or JSON lines. With -, they are printed.", FLAGS
)
flags.DEFINE_boolean("overwrite", False, "Starts from scratch, instead of resuming.", FLAGS)
flags.DEFINE_string("shard", "0/1", "With i/n, only part i of n of the files is ranked.", FLAGS)
flags.DEFINE_string(
    "overrides",
    None,
    "The review page's labels.csv. The people whom it marks as important are ranked first.",
    FLAGS,
)
for name, output in OUTPUTS.load_all().items():
    for flag, help_text in {name: output.help, **output.options}.items():
        if flag not in FLAGS:  # outputs may share an option
            flags.DEFINE_string(flag, None, help_text, FLAGS)
ranking_flags.define_ranking_flags(FLAGS)
runner.define_job_flags(FLAGS)


def main(*inputs: str) -> None:
    from point_jax.predicting.run import predict  # late, as it imports JAX

    summary = predict(inputs, **runner.get_command_arguments(FLAGS))
    print(summary, file=sys.stderr)
    sys.exit(1 if summary.failed_count else 0)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, takes_paths=True)
