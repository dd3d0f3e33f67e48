"""Writes a video at another aspect ratio, following whoever is speaking or matters most.

point-jax reframe --size=1080x1920 --output=tall.mp4 wide.mp4
point-jax reframe --layout=split --output=tall.mp4 --trajectory_output=windows.csv wide.mp4
point-jax reframe --trajectory=windows.csv --output=corrected.mp4 wide.mp4
point-jax reframe --annotate --output=ranked.mp4 wide.mp4
"""

from absl import flags

from data_pipelines.errors import UserError
from point_jax.cli import ranking_flags, runner

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "The video to write: .mp4, .mov or .mkv.", FLAGS)
flags.DEFINE_string(
    "aspect", None, "The output's aspect ratio, as width:height. The default is 9:16.", FLAGS
)
flags.DEFINE_string(
    "size", None, "The output's size in pixels, such as 1080x1920, instead of --aspect.", FLAGS
)
flags.DEFINE_float(
    "crf",
    None,
    "The constant rate factor, from 0 to 51; lower is better. It is 20 by default.",
    flag_values=FLAGS,
)
flags.DEFINE_enum(
    "layout", None, ["single", "split"], "With split, the two main people are stacked.", FLAGS
)
flags.DEFINE_string(
    "overrides", None, "A CSV of start,end,id, which sets the track to follow, in seconds.", FLAGS
)
flags.DEFINE_string(
    "predictions", None, "The JSON lines that predict wrote for the video. No model runs.", FLAGS
)
flags.DEFINE_string("trajectory_output", None, "The CSV to write the crop windows to.", FLAGS)
flags.DEFINE_string("trajectory", None, "A CSV of crop windows to render. No model runs.", FLAGS)
flags.DEFINE_boolean(
    "annotate", False, "Keeps the full frame, and draws each person's rank and id on it.", FLAGS
)
flags.DEFINE_boolean("overwrite", False, "Replaces the outputs, if they exist.", FLAGS)
ranking_flags.define_ranking_flags(FLAGS)


def main(*videos: str) -> None:
    from point_jax.reframing import reframe_video  # late, as it imports PyAV

    if len(videos) != 1:
        raise UserError(f"This command takes one video, after its flags, but got {len(videos)}.")
    reframe_video(videos[0], **runner.get_command_arguments(FLAGS))
    print(f"Wrote {' and '.join(filter(None, (FLAGS.output, FLAGS.trajectory_output)))}.")


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, takes_paths=True)
