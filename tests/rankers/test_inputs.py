"""Tests the forms of images and detections that `rank` and `rank_many` take."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import encode_pixels, make_noise_image

import point_jax
from point_jax import UserError

IMAGE = make_noise_image(100, 200)
# A person, a larger car and a doubtful person.
TABLE = np.array([[10, 10, 40, 90, 0.9, 0], [50, 5, 150, 95, 0.8, 2], [160, 5, 199, 95, 0.3, 0]])
SUPERVISION_DETECTIONS = SimpleNamespace(
    xyxy=TABLE[:, :4].astype(np.float32),
    confidence=TABLE[:, 4],
    class_id=TABLE[:, 5].astype(int),
    data={"class_name": np.array(["person", "car", "person"])},
)


@pytest.fixture
def ranker():
    return point_jax.load("max_scale")


def test_rank_reads_file_objects_and_rank_many_reads_paths(ranker, tmp_path):
    (file := tmp_path / "a.png").write_bytes(encode_pixels(IMAGE, "PNG"))
    with file.open("rb") as stream:
        ranking = ranker.rank(stream, TABLE[:, :4])
    np.testing.assert_array_equal(ranking.crop("2:1"), IMAGE)  # after the file has closed
    (from_path,) = ranker.rank_many([(file, TABLE[:, :4])])
    assert json.loads(json.dumps(ranking.to_dict())) == from_path.to_dict()
    for invalid_stream in (stream, io.StringIO("text"), io.BytesIO()):
        with pytest.raises(UserError, match='mode "rb"'):
            ranker.rank(invalid_stream, TABLE[:, :4])


@pytest.mark.parametrize(
    ("detections", "person_class"),
    [
        (TABLE, 0),
        (TABLE.tolist(), 0),
        (SUPERVISION_DETECTIONS, 0),
        (SUPERVISION_DETECTIONS, "person"),
        (SimpleNamespace(xyxy=TABLE[:, :4], conf=TABLE[:, 4], cls=TABLE[:, 5]), 0),
    ],
)
def test_several_classes_need_person_class(ranker, detections, person_class):
    with pytest.raises(UserError, match="person_class"):
        ranker.rank(IMAGE, detections)
    ranking = ranker.rank(IMAGE, detections, person_class=person_class)
    assert ranking.indices[ranking.order].tolist() == [2, 0]
    assert ranking.confidence.tolist() == [0.9, 0.3]
    assert [person["confidence"] for person in ranking.to_dict()["people"]] == [0.9, 0.3]


def test_min_confidence_excludes_given_detections():
    ranker = point_jax.load("max_scale", min_confidence=0.5)
    assert ranker.rank(IMAGE, TABLE[:, :5]).indices.tolist() == [0, 1]
    assert len(ranker.rank(IMAGE, TABLE[:, :4]).boxes) == 3
    with pytest.raises(UserError, match="from 0 to 1"):
        point_jax.load("max_scale", min_confidence=50)


@pytest.mark.parametrize(
    "detections",
    [[], TABLE[:0], TABLE[1:2], SimpleNamespace(xyxy=TABLE[:0, :4], class_id=None, data={})],
)
def test_detections_without_people_give_empty_ranking(ranker, detections):
    ranking = ranker.rank(IMAGE, detections, person_class=0)
    assert (ranking.to_dict()["people"], ranking.focal_point) == ([], (0.5, 0.5))


@pytest.mark.parametrize(
    ("detections", "person_class", "message"),
    [
        (TABLE[:, [0, 1, 2, 3, 5, 4]], None, "confidence is not from 0 to 1"),
        (TABLE[:, [0, 1, 2, 3, 4, 4]], None, "class id is not an integer"),
        (TABLE, "person", "no class names"),
        (TABLE[:, :5], 0, "no classes"),
        (TABLE[:, :3], None, "shape"),
    ],
)
def test_invalid_detections_raise_after_earlier_rankings(ranker, detections, person_class, message):
    valid = SimpleNamespace(xyxy=TABLE[:0, :4])
    rankings = ranker.rank_many([(IMAGE, valid), (IMAGE, detections)], person_class=person_class)
    assert not len(next(rankings).boxes)
    with pytest.raises(UserError, match=message):
        next(rankings)
