"""Writes a model to share, or to run without point_jax: as a directory, StableHLO or ONNX.

point-jax export --model=runs/fast --format=folder --output=models/fast
point-jax export --model=faces --format=onnx --output=faces.onnx
"""

from absl import flags

from data_pipelines.errors import UserError
from data_pipelines.utils import files
from point_jax.cli import runner

_FORMATS_BY_SUFFIX = {".onnx": "onnx", ".stablehlo": "stablehlo"}
_UNSUPPORTED_SUFFIXES = (
    ".tflite",
    ".mlmodel",
    ".mlpackage",
    ".pt",
    ".pth",
    ".pb",
    ".h5",
    ".keras",
    ".safetensors",
    ".zip",
)

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "model", None, "bodies, faces, a model's or run's directory, or hf://user/name.", FLAGS
)
flags.DEFINE_enum(
    "format",
    None,
    ["folder", "stablehlo", "onnx"],
    "The output format. The default is folder, unless --output ends in .onnx or .stablehlo.",
    FLAGS,
)
flags.DEFINE_string("output", None, "A new directory or file for the model.", FLAGS)
flags.DEFINE_string("config", None, runner.CONFIG_HELP, FLAGS)


def main() -> None:
    # Imported late, as they import JAX.
    from point_jax.exporting.directory import export_directory
    from point_jax.exporting.portable import export_portable
    from point_jax.store.loading import has_custom_modules

    output = files.resolve_output_path(FLAGS.output)
    suffix = output.suffix.lower()
    file_format = FLAGS.format or _FORMATS_BY_SUFFIX.get(suffix, "folder")
    if _FORMATS_BY_SUFFIX.get(suffix, file_format) != file_format and file_format != "folder":
        raise UserError(f"--output ends in {suffix}, but --format is {file_format}; change one.")
    if suffix in _UNSUPPORTED_SUFFIXES and not FLAGS.format:
        raise UserError(f"A model cannot be exported as {suffix}; use .onnx, .stablehlo or none.")
    if FLAGS.config and (file_format == "folder" or not has_custom_modules(FLAGS.model)):
        raise UserError("--config would do nothing for this model and format; remove it.")
    if file_format == "folder":
        export_directory(FLAGS.model, output)
        print(
            f"Wrote the directory {FLAGS.output}. To publish it: hf upload USER/NAME {FLAGS.output}"
        )
    else:
        difference = export_portable(FLAGS.model, file_format, output, FLAGS.config)
        print(f"Wrote {FLAGS.output}. Its scores are within {difference:.0e} of the model's.")


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["model", "output"])
