"""Measures how often a crop contains an entire important face, and how well faces are located.

python -m benchmarks.crops --predictions=ranked.jsonl --data=people.csv --aspect=9:16

The predictions are an output of `predict`, and the data has labelled faces.
"""

import collections
from pathlib import Path

import numpy as np
from absl import flags

from benchmarks.predictions import join_predictions
from data_pipelines.boxes import Boxes, compute_intersection_areas, get_box_centers, get_box_sizes
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.records import Record
from point_jax.cli import runner
from point_jax.config import default_config
from point_jax.cropping import selection
from point_jax.cropping.specs import parse_crop_spec
from point_jax.cropping.subjects import Subjects, estimate_face_boxes
from point_jax.detectors import matching
from point_jax.experiments import markdown
from point_jax.predicting.schema import get_subjects

FLAGS = flags.FlagValues()
flags.DEFINE_string("predictions", None, "The output of predict.", FLAGS)
flags.DEFINE_enum("box_kind", "body", ["body", "face"], "The kind of the predicted boxes.", FLAGS)
flags.DEFINE_string("data", None, runner.DATA_HELP, FLAGS)
flags.DEFINE_list("split", ["test"], "The splits to evaluate.", FLAGS)
flags.DEFINE_string("aspect", "9:16", "The crops' aspect ratio.", FLAGS)


def main() -> None:
    dataset = open_dataset(FLAGS.data, default_config().data)
    spec = parse_crop_spec(FLAGS.aspect, None, "largest")
    results, face_hits = collections.defaultdict(list), []
    for split in FLAGS.split:
        for record, prediction in join_predictions(
            Path(FLAGS.predictions), dataset.get_split(split)
        ):
            if not record.is_important.any():
                continue
            size = (prediction["width"], prediction["height"])
            largest_face = record.boxes[[get_box_sizes(record.boxes).prod(axis=1).argmax()]]
            strategies = {
                "the center": Subjects(largest_face[:0], np.ones(0), "face"),
                "the largest annotated face": Subjects(largest_face, np.ones(1), "face"),
                "--crops": get_subjects(prediction, FLAGS.box_kind),
            }
            if FLAGS.box_kind == "body":
                face_hits += _check_face_centers(record, strategies["--crops"])
            for name, subjects in strategies.items():
                crop_box = selection.select_crop_box(size, spec, subjects)
                fractions = _compute_visible_fractions(record.boxes, crop_box)
                is_truncated = (fractions > 0.1) & (fractions < 0.9)
                results[name].append(
                    [(fractions[record.is_important] > 0.999).any(), is_truncated.any()]
                )

    rows = [
        [name, len(image_results), *(f"{rate:.1%}" for rate in np.mean(image_results, axis=0))]
        for name, image_results in results.items()
    ]
    header = ["Cropped to", "Photos", "An important face is whole", "Any face is cut"]
    print(markdown.format_table(header, rows))
    if face_hits:
        located, estimated = np.mean(face_hits, axis=0)
        print(
            f"\nOf {len(face_hits)} important people with a detected body, the face contains the "
            f"located face's center in {located:.1%}, and the estimated one's in {estimated:.1%}."
        )


def _check_face_centers(record: Record, subjects: Subjects) -> list[list[bool]]:
    """Returns whether each important face has the centers of its located and estimated face."""
    affinity = matching.compute_face_body_affinity(record.boxes, subjects.boxes)
    candidates = (subjects.faces, estimate_face_boxes(subjects.boxes, "body"))
    centers = np.stack([get_box_centers(faces) for faces in candidates], axis=1)
    hits = []
    for face_index, body_index in zip(*matching.solve_assignment(affinity), strict=True):
        if record.is_important[face_index]:
            start, end = record.boxes[face_index].reshape(2, 2)
            is_inside = (start <= centers[body_index]) & (centers[body_index] <= end)
            hits.append(is_inside.all(axis=1).tolist())
    return hits


def _compute_visible_fractions(faces: Boxes, crop_box: selection.CropBox) -> np.ndarray:
    return compute_intersection_areas(faces, np.array([crop_box]))[:, 0] / get_box_sizes(
        faces
    ).prod(axis=1)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["predictions", "data"])
