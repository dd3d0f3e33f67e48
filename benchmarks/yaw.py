"""Checks the face detector's yaw against a CSV of faces with a column `pose`.

python -m benchmarks.yaw --data=people.csv
"""

import collections
import csv
from pathlib import Path

import numpy as np
from absl import flags
from sklearn.metrics import roc_auc_score

from data_pipelines.records import Record
from data_pipelines.utils.streams import raise_first_error
from point_jax.cli import runner
from point_jax.detectors import imputation
from point_jax.detectors.factory import DetectorFactory
from point_jax.experiments import markdown

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", None, "A CSV whose poses include frontal and profile.", FLAGS)
flags.DEFINE_multi_string("detector", [], runner.DETECTOR_HELP, FLAGS)


def main() -> None:
    labels_path = Path(FLAGS.data)
    boxes, poses = collections.defaultdict(list), collections.defaultdict(list)
    with labels_path.open() as stream:
        for row in csv.DictReader(stream):
            x, y, width, height = (float(row[name]) for name in ("x", "y", "width", "height"))
            boxes[row["image"]].append([x, y, x + width, y + height])
            poses[row["image"]].append(row["pose"])
    records = (Record(labels_path.parent / image, np.array(boxes[image])) for image in boxes)
    detected = imputation.impute_from_detections(
        records, DetectorFactory(FLAGS.detector), "face", lambda *_: 0
    )
    absolute_yaw = np.abs(
        np.concatenate([record.get_numeric_field("yaw") for record in raise_first_error(detected)])
    )
    pose = np.concatenate(list(poses.values()))
    is_detected = np.isfinite(absolute_yaw)

    rows = []
    for name in np.unique(pose):
        quartiles = np.percentile(absolute_yaw[is_detected & (pose == name)], [25, 50, 75])
        detection_rate = f"{is_detected[pose == name].mean():.0%}"
        rows.append(
            [
                name,
                (pose == name).sum(),
                detection_rate,
                ", ".join(f"{quartile:.0f}°" for quartile in quartiles),
            ]
        )
    print(markdown.format_table(["Pose", "Faces", "Found", "Quartiles of the absolute yaw"], rows))
    is_scored = is_detected & np.isin(pose, ["frontal", "profile"])
    auc = roc_auc_score(pose[is_scored] == "profile", absolute_yaw[is_scored])
    print(f"AUC of profile against frontal: {auc:.2f}")


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["data"])
