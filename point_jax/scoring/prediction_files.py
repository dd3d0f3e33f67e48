"""Reads a file of predictions, with one JSON line per image, and matches it to a dataset."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from data_pipelines import images
from data_pipelines.boxes import MAX_PEOPLE, Boxes, clip_boxes, rescale_boxes
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.errors import UserError
from data_pipelines.formats.spreadsheet import read_text
from data_pipelines.records import Record
from point_jax import metrics
from point_jax.detectors import matching
from point_jax.predicting.journal import read_base_directory

_MIN_MATCH_RATIO = 10
_EXPECTED_FORMAT = (
    '{"image": path, "people": [{"box": [left, top, right, bottom], "score": s}, ...]}'
)


@dataclasses.dataclass(frozen=True)
class ScoredBoxes:
    """One line of the file. `size` is the width and height that its boxes refer to, if given."""

    boxes: Boxes
    scores: Float[np.ndarray, " people"]
    size: Float[np.ndarray, "2"] | None = None

    def get_scaled_boxes(self, record: Record) -> Boxes:
        """Returns the boxes in pixels of the record's image."""
        size = images.size_of(record)
        boxes = self.boxes if self.size is None else rescale_boxes(self.boxes, self.size, size)
        return clip_boxes(boxes, *size)


EMPTY = ScoredBoxes(np.zeros((0, 4)), np.zeros(0))
FAILED = dataclasses.replace(EMPTY)  # a distinct object, so that `is` distinguishes the two


def transfer_labels(
    boxes: Boxes, kind: str, record: Record, annotated_kind: str, min_iou: float = matching.MIN_IOU
) -> Bool[np.ndarray, " people"]:
    """Returns whether each of `boxes` matches an important person of `record`, of either kind."""
    affinity = matching.compute_affinity(boxes, kind, record.boxes, annotated_kind, min_iou)
    matched, annotated = matching.solve_assignment(affinity)
    labels = np.zeros(len(boxes), bool)
    labels[matched] = record.is_important[annotated]
    return labels


def _infer_box_kind(predicted: Sequence[tuple[Record, Boxes]], annotated: str) -> str:
    """Returns the `annotated` kind, unless the other kind matches far more people."""

    def count_matches(kind: str) -> int:
        affinities = (
            matching.compute_affinity(boxes, kind, record.boxes, annotated)
            for record, boxes in predicted
        )
        return sum(len(matching.solve_assignment(affinity)[0]) for affinity in affinities)

    other = "body" if annotated == "face" else "face"
    is_other = count_matches(other) > _MIN_MATCH_RATIO * count_matches(annotated)
    return other if is_other else annotated


def score_prediction_file(
    file: Path, dataset: Dataset, split: str
) -> tuple[list[metrics.ImageResult], list[str], int]:
    """Matches a file to a split. An image or an important person that it lacks is a miss.

    Returns:
        A result for each image, notes for the reader, and the number of images that the file lacks.
    """
    records = dataset.get_split(split)
    others = [
        name for other in dataset.splits.values() if other is not records for name in other.names
    ]
    predictions = read_predictions(file, records.names, others)
    predicted = [
        (
            dataclasses.replace(record, image=b""),
            predictions.get(record.name, EMPTY).get_scaled_boxes(record),
        )
        for record in records
    ]
    kind = _infer_box_kind(predicted, dataset.box_kind)
    image_results = []
    for record, boxes in predicted:
        labels = transfer_labels(boxes, kind, record, dataset.box_kind)
        scores = predictions.get(record.name, EMPTY).scores
        image_results.append(metrics.evaluate_image(record, scores, labels))

    notes = []
    if kind != dataset.box_kind:
        notes.append(f"{file} has {kind} boxes, so each face is paired with its body.")
    failed_count = sum(prediction is FAILED for prediction in predictions.values())
    if failed_count:
        notes.append(
            f"{file} has an error for {failed_count} of {len(records)} images; they count as "
            "misses."
        )
    missing = [name for name in records.names if name not in predictions]
    if missing:
        notes.append(
            f"{file} lacks {len(missing)} of {len(records)} images, such as {missing[0]}; "
            "they count as misses."
        )
    return image_results, notes, len(missing)


def read_predictions(
    file: Path, names: Sequence[str], others: Sequence[str] = ()
) -> dict[str, ScoredBoxes]:
    """Returns the predictions for the images `names`, by name, and ignores other lines.

    A line belongs to an image if its path ends with the image's full path within the dataset. If
    several images among `names` and the dataset's `others` match, the longest path wins.
    """
    requested, known = set(names), {*names, *others}
    directory = read_base_directory(file)
    predictions: dict[str, ScoredBoxes] = {}
    for location, path, prediction in _iter_predictions(file):
        parts = PurePosixPath(os.path.normpath(directory / path.replace("\\", "/"))).parts
        suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        name = next((suffix for suffix in suffixes if suffix in known), None)
        if name in predictions:
            raise UserError(f"{location} is a second line for {name}; keep one.")
        if name is not None and name in requested:
            predictions[name] = prediction
    if not predictions:
        raise UserError(
            f"{file} has no image of this split. Check --split, and that its paths end as "
            f"the dataset's do, such as {names[0]}."
        )
    return predictions


def _iter_predictions(file: Path) -> Iterator[tuple[str, str, ScoredBoxes]]:
    lines = read_text(file).split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        location = f"{file}, line {number},"
        try:
            content = json.loads(line)
            yield location, os.fspath(content["image"]), _parse_prediction(content)
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{location} is not a prediction: {cause}. Write {_EXPECTED_FORMAT}"
            ) from None


def _parse_prediction(content: dict[str, Any]) -> ScoredBoxes:
    if content.get("error"):
        return FAILED
    people = content["people"]
    if not people:
        return EMPTY
    if len(people) > MAX_PEOPLE:
        raise ValueError(f"it has {len(people)} people, and the limit is {MAX_PEOPLE}")
    boxes = np.array([person["box"] for person in people], np.float64)
    scores = np.array([float(person["score"]) for person in people])
    if boxes.shape[1:] != (4,) or not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise ValueError("a box needs four finite numbers, and a score one")
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("a box ends before it starts, as x, y, width, height would")
    if boxes.max() < 2:
        raise ValueError("its boxes look like fractions of the image, not pixels")
    if "width" not in content and "height" not in content:
        return ScoredBoxes(boxes, scores)
    size = np.array([float(content["width"]), float(content["height"])])
    if not (size > 0).all():
        raise ValueError("its width and height must be positive")
    return ScoredBoxes(boxes, scores, size)
