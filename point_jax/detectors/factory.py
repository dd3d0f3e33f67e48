"""Selects and loads the detector for each kind of box."""

import copy
import numbers
from collections.abc import Sequence
from typing import Self, cast

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import UserError
from data_pipelines.utils.paths import parse_path
from point_jax.detectors.base import DETECTORS, Detector, UnavailableDetectorError

_BUILT_IN = {"body": "detr", "face": "yunet"}


class DetectorFactory:
    """Provides a detector for each kind of box, which it loads on first use.

    Attributes:
        default_box_kind: The kind of the first of `sources`, or else "body".
        min_confidence: The user's threshold, or None for each detector's own.
    """

    def __init__(self, sources: Sequence[str] = (), min_confidence: float | None = None) -> None:
        """Each of `sources` is a detector's name, or the path of a built-in one's weights."""
        is_valid = isinstance(min_confidence, numbers.Real) and 0 <= min_confidence <= 1
        if not (is_valid or min_confidence is None):
            raise UserError(f"min_confidence is {min_confidence!r}; give a number from 0 to 1.")
        self.min_confidence = min_confidence
        self._defaults = _BUILT_IN
        self._sources = {str(_find_detector_class(source).finds): source for source in sources}
        if len(self._sources) < len(sources):
            raise UserError("--detector names two detectors of the same kind of box; give one.")
        self.default_box_kind = cast(BoxKind, next(iter(self._sources), "body"))
        self._loaded: dict[tuple[type, float | None], Detector | UnavailableDetectorError] = {}

    def copy_with_default(self, name: str) -> Self:
        """Returns a copy whose default for one kind of box is the detector `name`."""
        detector_class = DETECTORS.find_class(name)
        if detector_class is None:
            raise UserError(
                f"model.detector is {name!r}; it must be one of {', '.join(DETECTORS.load_all())}."
            )
        factory = copy.copy(self)  # it shares the loaded detectors
        factory._defaults = self._defaults | {str(detector_class.finds): name}
        return factory

    def get_detector(self, kind: BoxKind, min_confidence: float | None = None) -> Detector:
        """Returns the detector for `kind`. A failed download is not retried."""
        source = self._sources.get(kind, self._defaults[kind])
        named_class = DETECTORS.find_class(source)
        # Any other source is a file of weights for the default detector.
        weights = None if named_class else source
        detector_class = named_class or _find_detector_class(self._defaults[kind])
        key = (detector_class, self.min_confidence if min_confidence is None else min_confidence)
        if key not in self._loaded:
            try:
                new_detector = detector_class(weights, key[1])
                # An explicit threshold is for matching candidates to known people.
                new_detector.truncates = min_confidence is not None
                self._loaded[key] = new_detector
            except UnavailableDetectorError as error:
                self._loaded[key] = error
        detector = self._loaded[key]
        if isinstance(detector, UnavailableDetectorError):
            raise detector
        return detector

    def get_detector_for_ranker(self, kind: BoxKind | None) -> Detector:
        """Returns the detector for a ranker's `kind`, or for `default_box_kind` if it is None."""
        if kind and self._sources and kind not in self._sources:
            other_kind = self.default_box_kind
            raise UserError(
                f"The model ranks {kind} boxes, and the detector {self._sources[other_kind]} finds "
                f"{other_kind} boxes. Change one of them."
            )
        return self.get_detector(kind or self.default_box_kind)


class DisabledDetectorFactory(DetectorFactory):
    """Provides no detectors, so that the synthetic scenes need no download."""

    def get_detector(self, kind: BoxKind, min_confidence: float | None = None) -> Detector:
        raise UnavailableDetectorError("detectors find nobody in the synthetic scenes")


def _find_detector_class(name: str) -> type[Detector]:
    path = parse_path(name)
    is_onnx = path.suffix.lower() == ".onnx" or (path.is_dir() and any(path.glob("*.onnx")))
    return DETECTORS.find_class(name) or DETECTORS.load_all()["yunet" if is_onnx else "detr"]
