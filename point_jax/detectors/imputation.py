"""Uses detectors to fill in what records lack: their boxes, or their people's optional fields."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from data_pipelines.boxes import BoxKind, validate_boxes
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.images import ScaleNeeded
from data_pipelines.records import Record
from data_pipelines.utils.streams import apply_stage
from point_jax.detectors import matching
from point_jax.detectors.factory import DetectorFactory

Records = Iterable[Record | UserError]

# The person is known to be present, so even a low-confidence detection is useful.
_MIN_CONFIDENCE = 0.1


def get_detector_kind(field: str, box_kind: BoxKind) -> BoxKind:
    """Returns the kind of detector that provides `field` for people with boxes of `box_kind`."""
    return "face" if field == "yaw" else box_kind


def check_available(detectors: DetectorFactory, kind: BoxKind) -> None:
    """Raises `UnavailableDetectorError` unless the detector of `kind` can be loaded."""
    detectors.get_detector(kind, _MIN_CONFIDENCE)


def detect_missing_boxes(
    records: Records,
    detectors: DetectorFactory,
    box_kind: BoxKind | None,
    scale_needed: ScaleNeeded,
) -> Iterator[Record | UserError]:
    """Detects the people of the records whose boxes are None."""

    def detect_boxes(incomplete: Records) -> Records:
        return detectors.get_detector_for_ranker(box_kind).detect_each(incomplete, scale_needed)

    return _apply_to_matching(lambda record: record.boxes is None, detect_boxes, records)


def impute_missing_fields(
    records: Records,
    fields: Sequence[str],
    box_kind: BoxKind,
    detectors: DetectorFactory,
    scale_needed: ScaleNeeded,
) -> Records:
    """Takes each of `fields` from a detector, in the records in which no person has it."""
    for field in fields:
        kind = get_detector_kind(field, box_kind)
        shared_fields = [other for other in fields if get_detector_kind(other, box_kind) == kind]
        records = _impute_field(records, field, shared_fields, detectors, kind, scale_needed)
    return records


def impute_from_detections(
    records: Records, detectors: DetectorFactory, kind: BoxKind, scale_needed: ScaleNeeded
) -> Iterator[Record | UserError]:
    """Sets each person's confidence and yaw to those of the matching detection of `kind`.

    A person without a match gets a confidence of 0, and no yaw.
    """
    detector = detectors.get_detector(kind, _MIN_CONFIDENCE)
    detect = functools.partial(detector.detect_each, scale_needed=scale_needed)
    for record, detected in apply_stage(detect, ((record, record) for record in records)):
        try:
            if isinstance(record, Record) and isinstance(detected, Record):
                detected = _match_detections(record, detected, kind)
            yield detected
        except UserError as error:
            yield PhotoError(*error.args)


def _impute_field(
    records: Records,
    field: str,
    shared_fields: Sequence[str],
    detectors: DetectorFactory,
    kind: BoxKind,
    scale_needed: ScaleNeeded,
) -> Iterator[Record | UserError]:
    def fill_records(incomplete: Records) -> Iterator[Record | UserError]:
        def detect_fields(records: Records) -> Records:
            return impute_from_detections(records, detectors, kind, scale_needed)

        pairs = ((record, record) for record in incomplete)
        for record, detected in apply_stage(detect_fields, pairs):
            if isinstance(detected, Record) and isinstance(record, Record):
                values = {
                    name: getattr(detected, name)
                    for name in shared_fields
                    if _is_field_missing(record, name)
                }
                detected = dataclasses.replace(record, image=detected.image, **values)
            yield detected

    return _apply_to_matching(
        lambda record: _is_field_missing(record, field), fill_records, records
    )


def _is_field_missing(record: Record, field: str) -> bool:
    try:
        return bool(np.isnan(record.get_numeric_field(field)).all())
    except UserError:  # the ranker reports it
        return False


def _match_detections(record: Record, detected: Record, kind: BoxKind) -> Record:
    boxes = validate_boxes(record.boxes, record.display_name)
    iou = matching.compute_iou_affinity(detected.boxes, boxes, matching.LOOSE_MIN_IOU)
    other_kind = "body" if kind == "face" else "face"
    face_body_affinity = matching.compute_affinity(detected.boxes, kind, boxes, other_kind)
    rows, people = matching.solve_assignment(np.where(iou > 0, 1 + iou, face_body_affinity))
    confidence, yaw = np.zeros(len(boxes)), np.full(len(boxes), np.nan)
    confidence[people] = detected.get_numeric_field("confidence")[rows]
    yaw[people] = detected.get_numeric_field("yaw")[rows]
    return dataclasses.replace(record, image=detected.image, confidence=confidence, yaw=yaw)


def _apply_to_matching(
    predicate: Callable[[Record], bool], stage: Callable[[Records], Records], records: Records
) -> Iterator[Record | UserError]:
    """Streams each run of records that satisfy `predicate` through `stage`, and passes the rest."""
    for is_matching, run in itertools.groupby(
        records, lambda record: isinstance(record, Record) and predicate(record)
    ):
        yield from (stage if is_matching else iter)(run)
