"""Converts a checkpoint of the authors' PyTorch code to a model directory.

point-jax convert --checkpoint=MS_h4_N2.pkl --box_kind=face --output=models/ms
"""

from absl import flags

from data_pipelines.utils import files
from data_pipelines.utils.paths import parse_path
from point_jax.cli import runner

FLAGS = flags.FlagValues()
flags.DEFINE_string("checkpoint", None, "The authors' .pkl file.", FLAGS)
flags.DEFINE_enum("box_kind", None, ["face", "body"], "Give face for MS and body for NCAA.", FLAGS)
flags.DEFINE_string("output", None, "A new directory for the model.", FLAGS)


def main() -> None:
    from point_jax.store.torch_import import convert_checkpoint  # late, as it imports JAX

    model = convert_checkpoint(
        parse_path(FLAGS.checkpoint), FLAGS.box_kind, files.resolve_output_path(FLAGS.output)
    )
    print(f"Wrote {FLAGS.output}: r = {model.submodules}, N_r = {model.modules}.")


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["checkpoint", "box_kind", "output"])
