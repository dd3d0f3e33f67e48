"""Tests crop box selection on synthetic boxes."""

import numpy as np
import pytest

from data_pipelines.errors import UserError
from point_jax.cropping import selection
from point_jax.cropping.specs import CropSpec, parse_aspect_ratio, parse_crop_specs
from point_jax.cropping.subjects import Subjects


def select_window(image_size, ratio, boxes, box_kind, clarity=None, decay=0.1, faces=None, **spec):
    subjects = Subjects(boxes, decay ** np.arange(len(boxes)), box_kind, clarity, faces)
    return selection.select_crop_box(image_size, CropSpec(ratio, **spec), subjects)


def make_face_boxes(*lefts, top=200):
    return np.array([[left, top, left + 60, top + 80] for left in lefts], float)


def get_containment_mask(window, boxes):
    return ((boxes[:, :2] >= window[:2]) & (boxes[:, 2:] <= window[2:])).all(axis=1).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_crop_box_is_maximal_and_contains_top_ranked_face(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(200, 2000, 2)
    ratio = rng.choice([9 / 16, 1, 16 / 9, size[0] / size[1]])
    corners = rng.uniform(0, size - 60, (rng.integers(1, 30), 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, 60, corners.shape)])
    window = np.array(select_window(tuple(size.tolist()), ratio, boxes, "face", rng.random()))
    width, height = extent = window[2:] - window[:2]
    assert (window[:2] >= 0).all()
    assert (window[2:] <= size).all()
    assert (extent == size).any()
    assert abs(width - ratio * height) <= max(ratio, 1) / 2
    assert get_containment_mask(window, boxes)[0]


def test_crop_box_centers_single_person_on_upper_third():
    assert select_window((1600, 900), 1, make_face_boxes(770), "face") == (350, 0, 1250, 900)
    assert select_window((900, 1600), 1, make_face_boxes(400, top=560), "face") == (
        0,
        300,
        900,
        1200,
    )
    _, top, _, _ = select_window((900, 1600), 16 / 9, np.array([[300.0, 400, 600, 1500]]), "body")
    assert 200 < top < 380


def test_crop_box_includes_second_person_if_both_fit():
    near, far = make_face_boxes(700, 1000), make_face_boxes(700, 1400)
    assert get_containment_mask(select_window((1600, 900), 9 / 16, near, "face"), near) == [
        True,
        True,
    ]
    assert select_window((1600, 900), 9 / 16, far, "face") == select_window(
        (1600, 900), 9 / 16, far[:1], "face"
    )


def test_crop_box_edge_avoids_bystander_face():
    boxes = make_face_boxes(700, 1500, 950)
    _, _, right, _ = select_window((1600, 900), 9 / 16, boxes, "face")
    assert not 950 < right < 1010


def test_crop_box_includes_group_when_clarity_is_low():
    boxes = make_face_boxes(500, 420, 800, 1150)
    assert (
        get_containment_mask(select_window((1600, 900), 1, boxes, "face", clarity=0.1), boxes)
        == [True] * 4
    )
    assert not get_containment_mask(
        select_window((1600, 900), 1, boxes, "face", clarity=0.9), boxes
    )[3]


def test_bystander_does_not_displace_main_body():
    bodies = np.array([[600.0, 100, 1000, 900], [1050, 150, 1300, 900]])
    faces = np.array([[760.0, 130, 840, 230], [1130, 170, 1200, 260]])
    window = select_window((1600, 900), 9 / 16, bodies, "body", decay=0.001, faces=faces)
    assert get_containment_mask(window, bodies) == [True, False]
    assert abs((window[0] + window[2]) / 2 - 800) < 40


def test_crop_box_follows_located_face_away_from_body_center():
    body, face = np.array([[200.0, 300, 1400, 800]]), np.array([[1280.0, 350, 1380, 470]])
    window = select_window((1600, 900), 9 / 16, body, "body", faces=face)
    assert get_containment_mask(window, face) == [True]


def test_crop_box_includes_pair_whose_faces_fit_without_head_margins():
    pair = np.array([[500.0, 200, 680, 440], [800, 200, 980, 440]])
    assert all(get_containment_mask(select_window((1600, 900), 9 / 16, pair, "face"), pair))


@pytest.mark.parametrize("seed", range(20))
def test_zoomed_crop_boxes_are_nested_in_size_and_leave_headroom(seed):
    rng = np.random.default_rng(seed)
    ratio = rng.choice([9 / 16, 4 / 5, 1, 16 / 9])
    corners = rng.uniform([0, 150], [2800, 1800], (rng.integers(1, 6), 2))
    faces = np.hstack([corners, corners + rng.uniform(60, 110) * np.array([1, 1.3])])
    heights = []
    for framing in ("head", "upper_body", "largest"):
        window = np.array(select_window((3000, 2000), ratio, faces, "face", framing=framing))
        width, height = window[2:] - window[:2]
        assert (window >= 0).all()
        assert (window[2:] <= (3000, 2000)).all()
        assert abs(width - ratio * height) <= max(ratio, 1)
        assert get_containment_mask(window, faces)[0]
        assert faces[0, 1] - window[1] >= 0.29 * (faces[0, 3] - faces[0, 1])
        heights.append(height)
    assert heights[0] < heights[1] < heights[2]


def test_zoom_stops_at_requested_pixel_size():
    window = select_window(
        (3000, 2000), 1, make_face_boxes(900), "face", size=(400, 400), framing="head"
    )
    assert (window[2] - window[0], window[3] - window[1]) == (400, 400)


def test_spec_parser_names_every_aspect_and_size():
    specs = parse_crop_specs("1:1, 16/9,1.91:1", "1200X630,400 × 400,", "head")
    assert list(specs) == ["1x1", "16x9", "1.91x1", "1200x630", "400x400"]
    assert specs["1200x630"] == CropSpec(1200 / 630, (1200, 630), "head")


@pytest.mark.parametrize(
    ("aspects", "sizes", "framing", "message"),
    [
        ("1,91:1", None, "largest", "ambiguous"),
        ("400:400", "400x400", "largest", "would both write"),
        (None, None, "torso", "upper_body"),
        *((None, size, "head", "such as 1200x630") for size in ("", "16:9", "0x5", "99999x99999")),
    ],
)
def test_spec_parser_rejects_invalid_values(aspects, sizes, framing, message):
    with pytest.raises(UserError, match=message):
        parse_crop_specs(aspects, sizes, framing)


def test_aspect_ratio_parser_accepts_valid_and_rejects_invalid_values():
    assert {
        parse_aspect_ratio(value) for value in ("9:16", " 9 / 16", "9x16", (9, 16), 0.5625)
    } == {0.5625}
    for invalid_value in ("", "tall", "9:0", "-1:1", "1:2:3", "nan", "1:1000", None):
        with pytest.raises(UserError, match="such as 9:16"):
            parse_aspect_ratio(invalid_value)
