"""The types of `predict`'s JSON lines, and their conversion from and to rankings."""

import math
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, cast, final

import numpy as np

from data_pipelines.boxes import Boxes, BoxKind
from data_pipelines.records import PERSON_FIELDS, Record
from point_jax.cropping.subjects import Subjects
from point_jax.results import FrameRanking, Ranking, Scores

_INPUT_FIELDS = ("box", "id", *PERSON_FIELDS)


class PersonPrediction(TypedDict):
    box: list[float]
    id: NotRequired[str]
    yaw: NotRequired[float]
    confidence: NotRequired[float]
    face: NotRequired[list[float]]
    score: float
    rank: int
    model_rank: NotRequired[int]  # only in an overridden image
    overridden: NotRequired[bool]  # the reviewer chose this person
    still_score: NotRequired[float]  # only in a video
    speaking: NotRequired[float]


class RankingFields(TypedDict):
    """The fields that the predictions for an image and for a frame share."""

    image: str
    width: int
    height: int
    people: list[PersonPrediction]
    clarity: NotRequired[float]
    focal_point: NotRequired[list[float]]
    file: NotRequired[str | None]  # the file's signature when it was ranked
    origin: NotRequired[str]  # the digest of the model and the source of boxes


@final
class ImagePrediction(RankingFields):
    overridden: NotRequired[bool]
    crop: NotRequired[list[int]]
    crops: NotRequired[dict[str, list[int]]]


@final
class FramePrediction(RankingFields):
    frame: int
    time: float
    shot: int
    recipe: NotRequired[str]  # the digest of the video options, boxes and speaker detector
    last: NotRequired[bool]


@final
class ErrorPrediction(TypedDict):
    image: str
    error: str
    origin: NotRequired[str]


Prediction = ImagePrediction | FramePrediction | ErrorPrediction


def serialize_ranking(image: str, record: Record, ranking: Ranking) -> ImagePrediction:
    """Returns the prediction for the image at the path `image`, whose people are `record`'s."""
    fields = ranking.to_dict()
    people = zip(serialize_input_fields(record), fields["people"], strict=True)
    # The box is the record's, which resuming compares.
    fields["people"] = [given | ranked | given for given, ranked in people]
    return cast(ImagePrediction, {"image": image} | fields)


def serialize_frame_ranking(video: str, record: Record, ranking: FrameRanking) -> FramePrediction:
    return cast(FramePrediction, serialize_ranking(video, record, ranking))


def serialize_input_fields(record: Record) -> list[dict[str, Any]]:
    """Returns each person's box and the optional fields that are copied from the input."""
    people: list[dict[str, Any]] = [{"box": box} for box in record.boxes.round(3).tolist()]
    if record.ids is not None:
        for person, person_id in zip(people, record.ids, strict=False):
            if person_id is not None:
                person["id"] = str(person_id)
    for field in PERSON_FIELDS:
        for person, value in zip(people, record.get_numeric_field(field).tolist(), strict=True):
            if not math.isnan(value):
                person[field] = value
    return people


def get_boxes(prediction: RankingFields) -> Boxes:
    return np.array([person["box"] for person in prediction["people"]]).reshape(-1, 4)


def get_faces(prediction: RankingFields) -> Boxes | None:
    people = prediction["people"]
    has_faces = people and "face" in people[0]
    return np.array([person["face"] for person in people]) if has_faces else None


def get_person_values(prediction: RankingFields, field: str) -> Scores:
    """Returns a numeric `field` of each person, or NaN for those who lack it."""
    return np.array([person.get(field, math.nan) for person in prediction["people"]], np.float64)


def get_subjects(prediction: RankingFields, box_kind: BoxKind) -> Subjects:
    """Returns the people of `prediction` in the order of their ranks, scored by any override."""
    people = sorted(prediction["people"], key=lambda person: person["rank"])
    ordered = cast(RankingFields, {"people": people})
    scores, clarity = np.array([person["score"] for person in people]), prediction.get("clarity")
    if prediction.get("overridden"):
        scores = np.array([person.get("overridden", False) for person in people], float)
        clarity = float(scores.any())
    return Subjects(get_boxes(ordered), scores, box_kind, clarity, get_faces(ordered))


def get_main_people(prediction: RankingFields) -> list[PersonPrediction]:
    """Returns the top-ranked person or, in an overridden image, whomever the reviewer chose."""
    if prediction.get("overridden"):
        return [person for person in prediction["people"] if "overridden" in person]
    return [person for person in prediction["people"] if person["rank"] == 1]


def get_crop_boxes(prediction: Mapping[str, Any]) -> dict[str, list[int]]:
    """Returns the crop boxes of `prediction` by name. A single crop's name is empty."""
    return {"": prediction["crop"]} if "crop" in prediction else prediction.get("crops", {})


def matches_record(prediction: Mapping[str, Any], record: Record) -> bool:
    """Returns whether `prediction` was computed from exactly the people of `record`."""
    stored = [
        {key: person[key] for key in _INPUT_FIELDS if key in person}
        for person in prediction["people"]
    ]
    return stored == serialize_input_fields(record)
