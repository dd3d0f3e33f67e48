"""Selects a crop box, by rules of photographic composition."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from data_pipelines.boxes import Boxes, clip_boxes, get_box_centers, get_box_sizes, scale_boxes
from point_jax.cropping.specs import CropSpec
from point_jax.cropping.subjects import Subjects

CropBox = tuple[int, int, int, int]  # left, top, right and bottom

EYE_LINE = 1 / 3  # the target position of a face, as a fraction of the crop's height
_GROUP_CLARITY_THRESHOLD = 0.3  # an image of lower clarity is treated as a group photo
_HEAD_MARGIN = 1.6  # the size of a head with its hair and a margin, in face sizes
_SHOULDER_WIDTH = 3.0  # in face widths
# The standard deviation of a face's position: in face sizes if it was detected or located in a
# body, and in body widths if it was estimated from the body's box.
_DETECTED_STD, _LOCATED_STD, _ESTIMATED_STD = 0.03, 0.2, 0.12
_MIN_COMPANION_SCORE = 0.1  # relative to the first person's
_MIN_COMPANION_SIZE = 0.4  # of the face, relative to the first person's
_MIN_RIVAL_SCORE = 0.3  # such a person may well be the main one, so their face is included
_MIN_EQUAL_SCORE = 0.6  # a zoomed crop includes only companions of this relative score
_MAX_PAIR_DISTANCE = 4  # in face heights
_SCORE_TOLERANCE = 0.1
_COVERAGE_TOLERANCE = 0.02
_TRUNCATION_COST = 0.2  # the shift, in crop lengths, that is worth not cutting through a face
_MIN_ZOOMED_SIDE = 96  # in pixels


class _Zoom(NamedTuple):
    """A framing's minimum extent in face heights, and the face's position in its height."""

    width: float
    height: float
    eye_line: float


_ZOOMS = {"upper_body": _Zoom(3.2, 5.0, 0.28), "head": _Zoom(1.7, 2.4, 0.47)}


def fit_aspect_ratio(size: tuple[int, int], ratio: float) -> tuple[int, int]:
    """Returns the largest width and height of this ratio that fit into `size`."""
    width, height = size
    return max(min(round(height * ratio), width), 1), max(min(round(width / ratio), height), 1)


def select_crop_box(size: tuple[int, int], spec: CropSpec, subjects: Subjects) -> CropBox:
    """Returns the crop box for `spec` in an image of `size`, positioned on `subjects`."""
    crop_size = fit_aspect_ratio(size, spec.ratio)
    composition = None
    if len(subjects.boxes):
        composition = _Composition(size, crop_size, subjects, _ZOOMS.get(spec.framing))
        crop_size = composition.choose_crop_size(spec)
    left, top = (
        composition.choose_start(axis, length)
        if composition and length < size[axis]
        else (size[axis] - length + 1) // 2
        for axis, length in enumerate(crop_size)
    )
    return left, top, left + crop_size[0], top + crop_size[1]


class _CandidateOffsets:
    """The remaining candidates for the crop's start along one axis."""

    def __init__(self, axis: int, length: int, image_length: int) -> None:
        self.axis = axis
        self.length = length
        self.starts: Int[np.ndarray, " offsets"] = np.arange(image_length - length + 1)

    def compute_margins(self, boxes: Boxes) -> Float[np.ndarray, "2 offsets people"]:
        """Returns the margin that each candidate leaves before and after each box."""
        starts = self.starts[:, None]
        return np.stack(
            [boxes[:, self.axis] - starts, starts + self.length - boxes[:, self.axis + 2]]
        )

    def compute_overhangs(self, boxes: Boxes) -> Float[np.ndarray, " offsets"]:
        """Returns the total length of `boxes` that lies outside each candidate."""
        return np.maximum(-self.compute_margins(boxes), 0).sum(axis=(0, 2))

    def retain_best(self, scores: np.ndarray, tolerance: float = 0) -> None:
        """Retains the candidates whose score is within `tolerance` of the highest."""
        self.starts = self.starts[scores >= scores.max() - tolerance]

    def retain_containing(self, boxes: Boxes) -> None:
        """Retains the candidates that contain all `boxes`, if any does."""
        self.retain_best((self.compute_overhangs(boxes) == 0).astype(float))


class _Composition:
    """Frames an image's main people, who are the first person and any companions that fit."""

    def __init__(
        self,
        size: tuple[int, int],
        max_crop_size: tuple[int, int],
        subjects: Subjects,
        zoom: _Zoom | None,
    ) -> None:
        self._size, self._max_crop_size, self._zoom = size, max_crop_size, zoom
        self._faces = subjects.faces
        self._heads = clip_boxes(scale_boxes(self._faces, _HEAD_MARGIN), *size)
        self._face_sizes = np.maximum(get_box_sizes(self._faces), 1e-3)
        self._position_stds = _compute_position_stds(subjects, self._face_sizes)
        self._has_bodies = subjects.box_kind == "body"
        self._shoulders = clip_boxes(scale_boxes(self._faces, _SHOULDER_WIDTH), *size)
        self._bodies = subjects.boxes if self._has_bodies else self._shoulders
        # A `Rule`'s scores may be negative, or all zero.
        weights = subjects.scores - min(subjects.scores.min(), 0) + 1e-9
        self._weights = weights / weights.sum()
        if not zoom and subjects.clarity is not None:
            is_group = subjects.clarity < _GROUP_CLARITY_THRESHOLD
            self._weights += is_group * (1 / len(weights) - self._weights) / 2
        self._main_people = self._select_main_people()

    def choose_crop_size(self, spec: CropSpec) -> tuple[int, int]:
        """Returns the framing's size, raised to `spec.size` so as not to enlarge the image."""
        if not self._zoom:
            return self._max_crop_size
        span = np.ptp(get_box_centers(self._faces[self._main_people]), axis=0)
        face_height = self._face_sizes[self._main_people, 1].max()
        extent = span + face_height * np.array([self._zoom.width, self._zoom.height])
        width, height = np.maximum(extent, spec.size or _MIN_ZOOMED_SIDE)
        bounds = np.round([max(width, height * spec.ratio), max(height, width / spec.ratio)])
        bounds = np.minimum(bounds, self._max_crop_size).astype(int)
        return fit_aspect_ratio(tuple(bounds.tolist()), spec.ratio)

    def choose_start(self, axis: int, length: int) -> int:
        """Applies the composition rules by priority, each breaking the previous rule's ties."""
        offsets = _CandidateOffsets(axis, length, self._size[axis])
        main_people = self._main_people
        offsets.retain_containing(self._faces[:1])
        offsets.retain_containing(self._faces[main_people])
        # Where the heads do not fit, the faces get equal margins.
        margins = offsets.compute_margins(self._heads[main_people]).min(axis=(0, 2))
        offsets.retain_best(np.minimum(margins, 0))
        first_included = self._compute_inclusion_probabilities(offsets, slice(1))[:, 0]
        offsets.retain_best(np.log(first_included + 1e-12), tolerance=0.2)

        if not self._zoom:
            if axis == 0:
                offsets.retain_containing(self._shoulders[main_people])
            included = self._compute_inclusion_probabilities(offsets, slice(None))
            offsets.retain_best(included @ self._weights, _SCORE_TOLERANCE)
            if axis == 0:
                overhangs = offsets.compute_overhangs(self._bodies[main_people])
                offsets.retain_best(-overhangs / length, _COVERAGE_TOLERANCE)
            elif self._has_bodies:  # a body that does not fit must not take the headroom
                offsets.retain_containing(self._bodies[main_people])

        span = self._faces[main_people, axis::2]
        eye_line = self._zoom.eye_line if self._zoom else EYE_LINE
        target_start = (span.min() + span.max()) / 2 - (eye_line if axis else 1 / 2) * length
        costs = np.abs(offsets.starts - target_start) / length
        if axis == 0:
            costs += (
                _TRUNCATION_COST / (2 if self._zoom else 1) * self._compute_truncations(offsets)
            )
        return int(offsets.starts[costs.argmin()])

    def _select_main_people(self) -> list[int]:
        """Adds, in the order of rank, each companion who fits with those before.

        A pair that stands together needs room only for its faces. A distant person of a low score
        needs room for the shoulders, or both would be cut at the edges. A zoomed crop omits them.
        """
        min_score = _MIN_EQUAL_SCORE if self._zoom else _MIN_COMPANION_SCORE
        relative_scores = self._weights / self._weights[0]
        heights, centers = self._face_sizes[:, 1], get_box_centers(self._faces)
        is_candidate = (relative_scores >= min_score) & (
            heights >= _MIN_COMPANION_SIZE * heights[0]
        )
        is_near = np.linalg.norm(centers - centers[0], axis=1) <= _MAX_PAIR_DISTANCE * heights[0]
        is_tied = relative_scores >= 1  # as are the people whom a reviewer chose
        is_rival = (relative_scores >= _MIN_RIVAL_SCORE) & (not self._zoom)
        main_people = [0]
        for index in (np.flatnonzero((is_candidate | is_tied)[1:]) + 1).tolist():
            is_pair = is_near[index] or is_tied[index] or is_rival[index]
            boxes = (self._faces if is_pair else self._shoulders)[[*main_people, index]]
            extent = boxes[:, 2:].max(axis=0) - boxes[:, :2].min(axis=0)
            if (is_pair or not self._zoom) and (extent + 1 <= self._max_crop_size).all():
                main_people.append(index)
        return main_people

    def _compute_inclusion_probabilities(
        self, offsets: _CandidateOffsets, people: slice, margin: np.ndarray | float = 0
    ) -> Float[np.ndarray, "offsets people"]:
        """Returns the probability that each face is inside the crop, widened by `margin`."""
        margins = offsets.compute_margins(self._faces[people]) + margin
        scaled = margins / self._position_stds[people, offsets.axis]
        return (1 + np.tanh(0.8 * scaled)).prod(axis=0) / 4  # approximates the normal CDF

    def _compute_truncations(self, offsets: _CandidateOffsets) -> Float[np.ndarray, " offsets"]:
        """Returns how many faces each candidate cuts, weighted by size, and at most 1."""
        sides = self._face_sizes[:, offsets.axis]
        touched = self._compute_inclusion_probabilities(offsets, slice(None), margin=sides)
        truncated = touched - self._compute_inclusion_probabilities(offsets, slice(None))
        return np.minimum(truncated @ (sides / sides[0]), 1)


def _compute_position_stds(
    subjects: Subjects, face_sizes: Float[np.ndarray, "people 2"]
) -> Float[np.ndarray, "people 2"]:
    if subjects.box_kind == "face":
        return _DETECTED_STD * face_sizes
    if subjects.located_faces is not None:
        return _LOCATED_STD * face_sizes
    return _ESTIMATED_STD * get_box_sizes(subjects.boxes)[:, [0, 0]] + 1e-3
