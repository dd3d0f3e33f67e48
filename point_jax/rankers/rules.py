"""The heuristic rankers, which need no training."""

import abc
from collections.abc import Iterable, Iterator

import numpy as np

from data_pipelines import images
from data_pipelines.boxes import Boxes, get_box_centers, get_box_sizes, normalize_boxes
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.records import Record
from data_pipelines.utils.prefetch import map_in_threads
from point_jax.detectors import imputation
from point_jax.rankers import saliency
from point_jax.rankers.base import RANKERS, Ranker
from point_jax.results import Ranking, Scores

__all__ = ["Rule"]


class Rule(Ranker):
    """A ranker that applies a fixed heuristic, to faces or bodies. A subclass defines `scores`.

    Every rule decodes the image, so that all methods reject the same files.
    """

    box_kind = None
    uses_devices = False

    def rank_each(self, records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
        return map_in_threads(self._rank_record, records)

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        return saliency.MAP_SIZE / min(width, height)

    def _rank_record(self, record: Record) -> Ranking:
        loaded = images.load_image(record, self.scale_needed)
        scores = self.scores(record, loaded)
        return Ranking(loaded.full_boxes, scores, scores, loaded.size)

    @abc.abstractmethod
    def scores(self, record: Record, photo: images.LoadedImage) -> Scores:
        """Scores the people of one image.

        Args:
            record: The image and its people.
            photo: The decoded image, with its RGB `pixels` at a reduced scale, `boxes` at that
                scale, and the `full_boxes` and `size` of the original.

        Returns:
            A score for each person; higher is more important.
        """


@RANKERS.register("most_center")
class MostCenter(Rule):
    """The negative distance, in pixels, from the box's center to the image's."""

    def scores(self, record: Record, photo: images.LoadedImage) -> Scores:
        return -np.linalg.norm(get_box_centers(photo.full_boxes) - np.divide(photo.size, 2), axis=1)


@RANKERS.register("max_scale")
class MaxScale(Rule):
    """The fraction of the image that the box covers."""

    def scores(self, record: Record, photo: images.LoadedImage) -> Scores:
        return get_box_sizes(photo.full_boxes).prod(axis=1) / np.prod(photo.size)


@RANKERS.register("max_saliency")
class MaxSaliency(Rule):
    """The fraction of the image's saliency that lies inside the box."""

    notes = ("Saliency is by spectral residual, instead of the paper's detector.",)

    def scores(self, record: Record, photo: images.LoadedImage) -> Scores:
        fractions = normalize_boxes(photo.full_boxes, photo.size)
        return saliency.sum_inside_boxes(saliency.compute_saliency_map(photo.pixels), fractions)


@RANKERS.register("max_confidence")
class MaxConfidence(Rule):
    """The detector's confidence: the papers' Max-Face on faces, and Max-Pedestrian on bodies."""

    needs: tuple[str, ...] = ("confidence",)

    def scores(self, record: Record, photo: images.LoadedImage) -> Scores:
        confidence = record.get_numeric_field("confidence")
        if np.isnan(confidence).any():
            raise PhotoError(
                f"{record.display_name}: max_confidence needs each person's confidence."
            )
        return confidence


class _MaxDetection(MaxConfidence):
    """One detector's confidence in each person, regardless of any confidence in the data."""

    needs = ()

    def rank_each(self, records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
        (kind,) = self.detects
        detected = imputation.impute_from_detections(
            records, self.detectors, kind, self.scale_needed
        )
        return super().rank_each(detected)


@RANKERS.register("max_face")
class MaxFace(_MaxDetection):
    """The face detector's confidence in the person's face."""

    detects = ("face",)


@RANKERS.register("max_pedestrian")
class MaxPedestrian(_MaxDetection):
    """The body detector's confidence in the person's body."""

    detects = ("body",)
