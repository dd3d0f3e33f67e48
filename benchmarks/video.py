"""Times `predict` and `reframe` on a clip that is enlarged to 720p and repeated to any length.

python -m benchmarks.video --clip=FILE --minutes=1,10
"""

import tempfile
from pathlib import Path

import av
import numpy as np
from absl import flags

from benchmarks.commands import time_command
from data_pipelines.video import decoding
from point_jax.cli import runner
from point_jax.experiments import markdown
from point_jax.reframing.audio import plan_audio
from point_jax.reframing.encoder import Renderer, Target, write_video

FLAGS = flags.FlagValues()
flags.DEFINE_string("clip", None, "A short video of people.", FLAGS)
flags.DEFINE_list("minutes", ["1", "10"], "The lengths that predict is timed on.", FLAGS)
flags.DEFINE_string("model", "faces", runner.MODEL_HELP, FLAGS)
flags.DEFINE_string("detector", None, runner.DETECTOR_HELP, FLAGS)
flags.DEFINE_string("speaker_weights", None, "A local copy of LR-ASD's weights.", FLAGS)

_FRAME_SIZE = (1280, 720)
_GAP_SECONDS = 0.04


def main() -> None:
    names = ("model", "detector", "speaker_weights")
    model_flags = [f"--{name}={FLAGS[name].value}" for name in names if FLAGS[name].value]
    first_minutes, *other_minutes = map(float, FLAGS.minutes)
    runs = [("predict", 0.05), ("predict", first_minutes), ("reframe", first_minutes)]
    runs += [("predict", minutes) for minutes in other_minutes]
    rows = []
    with tempfile.TemporaryDirectory() as work_directory:
        enlarged_path = Path(work_directory, "enlarged.mp4")
        video_path = Path(work_directory, "repeated.mp4")
        renderer = Renderer(
            _FRAME_SIZE, lambda frame: frame.to_srgb(*_FRAME_SIZE), keeps_color_space=False
        )
        clip_path = Path(FLAGS.clip)
        target = Target(enlarged_path, plan_audio(clip_path))
        write_video(next(decoding.read_frames(clip_path)), target, renderer)
        for command, minutes in runs:
            _repeat_clip(enlarged_path, video_path, 60 * minutes)
            output_path = Path(work_directory, "out.mp4" if command == "reframe" else "out.jsonl")
            seconds, peak_gb = time_command(
                command, *model_flags, f"--output={output_path}", "--overwrite", str(video_path)
            )
            duration = decoding.read_duration(video_path)
            rows.append(
                [command, duration, seconds, f"{duration / seconds:.2f}×", f"{peak_gb:.2f}"]
            )
    header = ["Command", "Video, s", "Time, s", "Against real time", "Peak memory, GB"]
    print(markdown.format_table(header, rows[1:]))  # the first run warms the compilation cache


def _repeat_clip(clip_path: Path, output_path: Path, seconds: float) -> None:
    """Remuxes the clip's streams repeatedly, until the output lasts `seconds`."""
    period = decoding.read_duration(clip_path) + _GAP_SECONDS
    with av.open(str(output_path), "w") as target, av.open(str(clip_path), "r") as template:
        streams = [target.add_stream_from_template(stream) for stream in template.streams]
        for start in np.arange(0, seconds, period):
            with av.open(str(clip_path), "r") as source:
                for packet in source.demux():
                    if packet.dts is None or packet.pts is None or not packet.time_base:
                        continue
                    if start + packet.dts * packet.time_base < seconds:
                        offset = round(start / packet.time_base)
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = streams[packet.stream_index]
                        target.mux(packet)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["clip"])
