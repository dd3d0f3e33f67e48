"""The base class of rankers whose weights are fitted on fixed features."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from ml_collections import ConfigDict

from data_pipelines.boxes import Boxes, BoxKind
from data_pipelines.errors import UserError
from data_pipelines.records import Record
from data_pipelines.utils.streams import iter_batches, raise_first_error
from point_jax.config.unused import DEEP_CUE_SETTINGS
from point_jax.detectors import imputation
from point_jax.rankers.base import Ranker, RankerContext
from point_jax.rankers.fitted import deep
from point_jax.rankers.fitted.features import FeatureExtractor, ImageFeatures
from point_jax.results import Ranking, Scores

if TYPE_CHECKING:  # ranking does not need TensorFlow Datasets
    from data_pipelines.datasets.dataset import Dataset

__all__ = ["FitResult", "FittedRanker"]

# Maps each feature that is derived from an optional field of a record to that field.
FEATURE_FIELDS = {"attention": "yaw", "pose": "yaw", "confidence": "confidence"}
_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class FitResult:
    """The result of fitting.

    Attributes:
        features: The names of the cues or measures in use.
        arrays: The weights.
        choices: The hyperparameters that were selected on validation data, as JSON values.
        notes: Sentences on what was omitted or substituted.
        imputed_fields: The optional fields that came from a detector, as they then do in ranking.
    """

    features: list[str]
    arrays: dict[str, np.ndarray]
    choices: dict[str, Any]
    notes: list[str]
    imputed_fields: Sequence[str] = ()


class FittedRanker(Ranker):
    """A ranker that `compare` fits. A subclass defines `fit_weights` and `score_images`.

    Attributes:
        uses_configured_cues: Whether it needs the deep cues of `personrank.cues`, or only the
            geometric measures.
        fixed_cues: The cues that it needs instead of those, if any.
        supported_fields: The optional fields of a `Record` that it can use.
        fit_result: The result of `fit_weights`.
    """

    uses_configured_cues: ClassVar[bool] = True
    fixed_cues: ClassVar[tuple[str, ...]] = ()
    supported_fields: ClassVar[tuple[str, ...]] = ("yaw",)
    setting_prefixes = tuple(f"personrank.{name}" for name in ("cues", *DEEP_CUE_SETTINGS))

    def __init__(
        self,
        fit_result: FitResult,
        extractor: FeatureExtractor,
        context: RankerContext | None = None,
        get_cached_features: Callable[[Record], ImageFeatures] | None = None,
    ) -> None:
        """With `get_cached_features`, features are looked up instead of extracted."""
        super().__init__(context)
        self._get_cached_features = get_cached_features
        self.fit_result = fit_result
        self.extractor = extractor
        self.box_kind = extractor.box_kind
        self.notes = tuple(fit_result.notes)
        fields = [FEATURE_FIELDS[name] for name in fit_result.features if name in FEATURE_FIELDS]
        self.uses = tuple(field for field in fields if field not in fit_result.imputed_fields)
        self._imputed_fields = [field for field in fit_result.imputed_fields if field in fields]
        self.detects = tuple(
            imputation.get_detector_kind(field, extractor.box_kind)
            for field in self._imputed_fields
        )

    @staticmethod
    def check_data(dataset: "Dataset") -> None:
        """Raises `MissingFieldError` if the method cannot learn from this dataset."""

    @staticmethod
    @abc.abstractmethod
    def fit_weights(
        train: Sequence[ImageFeatures], val: Sequence[ImageFeatures], config: ConfigDict, seed: int
    ) -> FitResult:
        """Fits the method.

        Args:
            train: The features of the training images, on which the weights are fitted.
            val: The features of the validation images, on which hyperparameters are selected.
            config: The `personrank` section of the config.
            seed: The seed of any sampling.

        Returns:
            The weights and hyperparameters, which become `fit_result`.
        """

    @abc.abstractmethod
    def score_images(self, batch: Sequence[ImageFeatures]) -> list[tuple[Scores, Scores]]:
        """Scores a batch of images.

        Args:
            batch: The features of each image. Every image has at least one person.

        Returns:
            The scores and the logits of each image.
        """

    def rank_each(self, records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
        for batch in self._batch_images(self.extract_features(records)):
            nonempty = [item for item in batch if isinstance(item, ImageFeatures) and len(item)]
            scored = iter(self.score_images(nonempty))
            for features in batch:
                if isinstance(features, UserError):
                    yield features
                else:
                    scores, logits = next(scored) if len(features) else (np.zeros(0), np.zeros(0))
                    yield Ranking(features.record.boxes, scores, logits, features.size)

    def _batch_images(self, items: Iterable[ImageFeatures | UserError]) -> Iterator[list[Any]]:
        """Yields the batches for `score_images`."""
        return iter_batches(items, _BATCH_SIZE)

    def extract_features(
        self, records: Iterable[Record | UserError]
    ) -> Iterable[ImageFeatures | UserError]:
        """Returns the features of each image."""
        if self._get_cached_features:
            return map(self._get_cached_features, raise_first_error(records))
        kind = self.extractor.box_kind
        imputed = imputation.impute_missing_fields(
            records, self._imputed_fields, kind, self.detectors, self.scale_needed
        )
        return self.extractor(imputed)

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        return self.extractor.scale_needed(boxes, width, height)

    def serialize_model(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the settings and the arrays that `restore` takes."""
        settings = {
            "features": self.fit_result.features,
            "choices": self.fit_result.choices,
            "notes": self.fit_result.notes,
            "detected": self._imputed_fields,
            "spatial": list(self.extractor.spatial),
            "backbone": dataclasses.asdict(self.extractor.settings),
        }
        backbone = self.extractor.weights if deep.select_deep_cues(self.fit_result.features) else {}
        return settings, {"fit": self.fit_result.arrays, "backbone": backbone}

    @classmethod
    def restore(
        cls, settings: Mapping[str, Any], arrays: dict[str, Any], box_kind: BoxKind
    ) -> Self:
        fit_result = FitResult(
            settings["features"],
            arrays["fit"],
            settings["choices"],
            settings["notes"],
            settings.get("detected", ()),
        )
        backbone = deep.DeepSettings(**settings["backbone"])
        weights = arrays.get("backbone", {})
        extractor = FeatureExtractor(
            backbone, box_kind, fit_result.features, weights, settings["spatial"]
        )
        return cls(fit_result, extractor, settings.get("context"))
