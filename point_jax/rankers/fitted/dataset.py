"""Fits any `FittedRanker` on a dataset, whose features are extracted only once."""

import dataclasses
import itertools
import time
from collections.abc import Sequence

from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.errors import UserError
from data_pipelines.records import Record
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import raise_first_error
from point_jax.detectors import imputation
from point_jax.detectors.base import UnavailableDetectorError
from point_jax.detectors.factory import DetectorFactory
from point_jax.rankers.base import RankerContext
from point_jax.rankers.fitted.base import FEATURE_FIELDS, FittedRanker
from point_jax.rankers.fitted.features import FeatureExtractor, ImageFeatures
from point_jax.rankers.fitted.model_selection import is_informative


class FeatureDataset:
    """Extracts the features of each split on first use, and caches them in memory.

    Those of `fields` that the training images lack are imputed by `detectors`, if available. With
    `as_clips`, a split consists of all frames, labelled or not, ordered by clip.

    Attributes:
        extraction_seconds: The time that each split's extraction took.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: ConfigDict,
        cues: Sequence[str],
        fields: Sequence[str],
        detectors: DetectorFactory,
        as_clips: bool = False,
    ) -> None:
        self._as_clips = as_clips
        self._dataset = dataset
        self._extractor = FeatureExtractor.from_config(config, dataset.box_kind, cues)
        self._detectors = detectors
        self._imputed_fields: list[str] = []
        self._notes: dict[str, str] = {}
        self._splits: dict[str, list[ImageFeatures]] = {}
        self.extraction_seconds: dict[str, float] = {}
        train = dataset.get_split("train")
        for field in fields:
            if train.missing_counts[field] == train.person_count:
                self._try_imputation(field)

    def fit_ranker(
        self, method: type[FittedRanker], config: ConfigDict, seed: int = 0
    ) -> FittedRanker:
        """Fits on train and selects on val.

        `config` may differ from the dataset's, except in the backbone.
        """
        train, val = self._get_features("train"), self._get_features("val")
        if not self._as_clips and not any(map(is_informative, train)):
            raise UserError(
                f"{self._dataset.path}: no training image has both an important person and "
                "another, so there is nothing to learn from."
            )
        fit_result = method.fit_weights(train, val, config.personrank, seed)
        used_fields = {FEATURE_FIELDS.get(name) for name in fit_result.features}
        noted_fields = [
            name for name in self._notes if name in used_fields or name not in self._imputed_fields
        ]
        notes = [*fit_result.notes, *map(self._notes.__getitem__, noted_fields)]
        fit_result = dataclasses.replace(
            fit_result, notes=notes, imputed_fields=self._imputed_fields
        )
        return method(fit_result, self._extractor, RankerContext(self._detectors))

    def bind_split(self, ranker: FittedRanker, split: str) -> FittedRanker:
        """Returns a copy of `ranker` that looks up the cached features of `split`."""
        features_by_key = {
            _get_record_key(features.record): features for features in self._get_features(split)
        }

        return type(ranker)(
            ranker.fit_result,
            ranker.extractor,
            RankerContext(self._detectors),
            lambda record: features_by_key[_get_record_key(record)],
        )

    def _try_imputation(self, field: str) -> None:
        kind = imputation.get_detector_kind(field, self._dataset.box_kind)
        try:
            imputation.check_available(self._detectors, kind)
        except UnavailableDetectorError as error:
            self._notes[field] = f"No detector gave the {field}: {str(error).rstrip('.')}."
        else:
            self._imputed_fields.append(field)
            self._notes[field] = f"The {field} is from the {kind} detector, as the data has none."

    def _get_features(self, name: str) -> list[ImageFeatures]:
        """Returns the features of all clips, or else of the images with an important person."""
        if name not in self._splits:
            split = self._dataset.get_split(name)
            indices = split.labelled_indices
            if self._as_clips:
                indices = list(itertools.chain(*split.group_by_clip()))
            records = imputation.impute_missing_fields(
                (split[index] for index in indices),
                self._imputed_fields,
                self._dataset.box_kind,
                self._detectors,
                self._extractor.scale_needed,
            )
            start = time.perf_counter()
            features = raise_first_error(self._extractor(records))
            progress = create_progress_bar(f"Extracting {name} features", len(indices), features)
            self._splits[name] = list(progress)
            self.extraction_seconds[name] = time.perf_counter() - start
        return self._splits[name]


def _get_record_key(record: Record) -> tuple[str, bytes]:
    """Includes the boxes, as the papers' datasets may list an image twice with different boxes."""
    return record.name, record.boxes.astype("float32").tobytes()
