"""Measures the effect of bfloat16 on a model's scores and rankings.

python -m benchmarks.precision --model=faces --data=DIR [--detect] [--splits=train,val]
"""

import dataclasses

import numpy as np
from absl import flags

import point_jax
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.utils.streams import raise_first_error
from point_jax.cli import runner

FLAGS = flags.FlagValues()
flags.DEFINE_string("model", None, runner.MODEL_HELP, FLAGS)
flags.DEFINE_string("data", None, runner.DATA_HELP, FLAGS)
flags.DEFINE_list("splits", "val", "The splits to rank.", FLAGS)
flags.DEFINE_boolean("detect", False, "Rank detected boxes instead of annotated ones.", FLAGS)
flags.DEFINE_string("detector", None, runner.DETECTOR_HELP, FLAGS)


def main() -> None:
    float32_ranker, bfloat16_ranker = (
        point_jax.load(FLAGS.model, detector=FLAGS.detector, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    for split in FLAGS.splits:
        records = list(open_dataset(FLAGS.data).get_split(split))
        if FLAGS.detect:
            detections = raise_first_error(
                float32_ranker.detectors.get_detector_for_ranker(
                    float32_ranker.box_kind
                ).detect_each(records)
            )
            records = [
                dataclasses.replace(detected, image=record.image)
                for detected, record in zip(detections, records, strict=True)
            ]
        pairs = list(
            zip(float32_ranker.rank_many(records), bfloat16_ranker.rank_many(records), strict=True)
        )
        differences = np.concatenate(
            [np.abs(expected.scores - actual.scores) for expected, actual in pairs]
        )
        agreement_count = sum(
            np.array_equal(expected.order[:1], actual.order[:1]) for expected, actual in pairs
        )
        print(
            f"{split}: the same person is first in {agreement_count} of {len(pairs)} images. "
            f"Scores change by {differences.mean():.4f} on average, and by "
            f"{differences.max():.4f} at most."
        )


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["model", "data"])
