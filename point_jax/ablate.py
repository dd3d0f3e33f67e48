"""Reproduces an ablation of the papers, or sweeps any setting, over several seeds.

point-jax ablate --config=configs/ncaa.py --config.data.path=DIR --study=cues
point-jax ablate --config=demo --sweep=train.learning_rate=1e-3,3e-4

Running the same command again skips the finished runs.
"""

from pathlib import Path

from absl import flags

from data_pipelines.errors import UserError
from data_pipelines.utils import files
from point_jax.cli import runner
from point_jax.cli.config_flags import ConfigFlags
from point_jax.experiments import studies, sweeps

FLAGS = flags.FlagValues()
flags.DEFINE_list(
    "study", [], f"The papers' tables: all, or some of {', '.join(studies.STUDIES)}.", FLAGS
)
flags.DEFINE_multi_string(
    "sweep", [], "A setting and the values to try, as NAME=A,B. Several sweeps form a grid.", FLAGS
)
flags.DEFINE_integer(
    "seeds",
    3,
    "The number of runs of each row, with seeds from config.train.seed on.",
    1,
    flag_values=FLAGS,
)
flags.DEFINE_string(
    "workdir",
    None,
    "The directory for runs and tables. The default is runs/<config name>-studies.",
    FLAGS,
)
flags.DEFINE_multi_string("detector", [], f"For PersonRank's yaw. {runner.DETECTOR_HELP}", FLAGS)
CONFIG = ConfigFlags(FLAGS, ("data", "model", "train", "personrank", "eval"))
runner.define_job_flags(FLAGS)


def main() -> None:
    if not (FLAGS.study or FLAGS.sweep):
        raise UserError("This command needs --study=NAME or --sweep=SETTING=A,B; see --help.")
    config = CONFIG.build_config()
    selected = studies.select_studies(FLAGS.study, config)
    selected = selected | sweeps.build_sweep(FLAGS.sweep, config, FLAGS.seeds)
    CONFIG.reject_unused(studies.find_settings_unused_in(selected.values()))
    CONFIG.reject_unused_for_data(config.data.path, config)
    if FLAGS.detector and all(study.method == "point" for study in selected.values()):
        raise UserError("--detector would do nothing, as only PersonRank uses it; remove it.")
    default_workdir = Path("runs", f"{Path(FLAGS.config).stem}-studies")
    workdir = files.resolve_output_path(FLAGS.workdir or default_workdir)

    # Imported late, so that flag errors do not wait for JAX.
    from point_jax.experiments.ablation import run_studies

    for table in run_studies(config, selected, FLAGS.seeds, workdir, FLAGS.detector):
        print(table, flush=True)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["config"])
