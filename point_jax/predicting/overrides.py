"""Applies a reviewer's choice of the main people to predictions, reversibly."""

import logging
from pathlib import Path

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.formats.box_kinds import detect_box_kind
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from data_pipelines.utils import paths
from point_jax.detectors import matching
from point_jax.detectors.annotations import MediaFiles
from point_jax.predicting.schema import ImagePrediction, get_boxes

_LOGGER = logging.getLogger(__name__)


class Overrides:
    """The labels of --overrides, such as the review page's download.

    Attributes:
        file: The value of --overrides.
    """

    def __init__(self, file: Path, media_files: MediaFiles) -> None:
        """Raises `UserError` if `file` is invalid for `media_files`, or labels none of them."""
        self.file = file
        if not file.is_file():
            raise UserError(f"--overrides is {file}, which is not a file; check the path.")
        self._annotations = read_annotations(file, ClassSelection())
        entries = {paths.canonicalize_path(item.path): item for item in self._annotations.entries}
        requested = set(map(paths.canonicalize_path, media_files))
        self._entries = {key: entry for key, entry in entries.items() if key in requested}
        others = [entry.path for key, entry in entries.items() if key not in requested]
        missing = [path for path in others if not path.exists()]
        if not self._entries and len(missing) == len(others):
            example = f", but {missing[0]} and others that do not exist" if missing else ""
            raise UserError(
                f"{file} labels none of these images{example}. Run the command in the directory "
                "in which the report was made, or fix the paths."
            )
        for entry in self._entries.values():
            entry.to_raw_record()  # raises for an invalid row
        people = (person for entry in self._entries.values() for person in entry.people)
        self._box_kind = detect_box_kind(person.left_top_width_height[2:] for person in people)
        if missing:
            _LOGGER.warning(
                f"{file} labels {len(missing)} images that do not exist, such as {missing[0]}."
            )
        _LOGGER.info(f"{file} labels {len(self._entries)} of these images.")

    def apply_labels(self, path: Path, prediction: ImagePrediction, box_kind: BoxKind) -> None:
        """Ranks the labelled people of the image at `path` first, in place.

        Raises:
            PhotoError: A labelled person matches none of the prediction's boxes.
        """
        entry = self._entries.get(paths.canonicalize_path(path))
        if entry is None:
            return
        record = entry.to_record((prediction["width"], prediction["height"]))
        labelled, boxes = record.boxes[record.is_important], get_boxes(prediction)
        _, indices = matching.solve_assignment(matching.compute_iou_affinity(labelled, boxes))
        if len(indices) < len(labelled) and self._box_kind:  # as after a review with another model
            affinity = matching.compute_affinity(labelled, self._box_kind, boxes, box_kind)
            _, indices = matching.solve_assignment(affinity)
        if len(indices) < len(labelled):
            raise PhotoError(
                f"{self.file} marks a person in {path} whom no ranked box matches, so the model's "
                "ranking is retained. Review the image again, or add the person with --boxes."
            )
        people = prediction["people"]
        chosen = [people[index] for index in indices]
        # Outside a review, as in an edited output of `predict`, only the differences are choices.
        is_unchanged = [person["rank"] for person in chosen] == [1] or not people
        if is_unchanged and not self._annotations.is_reviewed:
            return
        _drop_crop_boxes(prediction)
        prediction["overridden"] = True
        for person in chosen:
            person["overridden"] = True
        ordered = sorted(people, key=lambda person: ("overridden" not in person, person["rank"]))
        for rank, person in enumerate(ordered, 1):
            person["model_rank"], person["rank"] = person["rank"], rank


def remove_override(prediction: ImagePrediction) -> None:
    """Restores the model's ranking, in place."""
    if prediction.pop("overridden", False):
        _drop_crop_boxes(prediction)
        for person in prediction["people"]:
            person.pop("overridden", None)
            person["rank"] = person.pop("model_rank")


def _drop_crop_boxes(prediction: ImagePrediction) -> None:
    """Removes the crop boxes of an earlier run, which frame other people."""
    prediction.pop("crop", None)
    prediction.pop("crops", None)
