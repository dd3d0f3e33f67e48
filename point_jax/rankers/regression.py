"""The SVR-Person and VIP baselines. Each is a linear ν-SVR, stored as a weight per feature."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from point_jax.config import PERSONRANK_CUES
from point_jax.rankers.base import RANKERS
from point_jax.rankers.fitted.base import FEATURE_FIELDS, FitResult, FittedRanker
from point_jax.rankers.fitted.features import ImageFeatures, Rows
from point_jax.rankers.fitted.model_selection import (
    compute_feature_scale,
    has_field,
    sample_pairs,
    select_best_candidate,
    select_usable_cues,
)
from point_jax.results import Scores

_VIP_MEASURES = ("to_centre", "to_centroid", "scale", "sharpness", "occlusion")
_VIP_OPTIONAL_FIELDS = {name: FEATURE_FIELDS[name] for name in ("pose", "confidence")}
_PENALTIES = (1.0, 10.0, 100.0, 1000.0)  # the SVR's C, times its number of rows
_MAX_PAIRS = 3000  # the SVR's time and memory grow with the square of this


class LinearRanker(FittedRanker):
    """Scores each person by a weighted sum of their features.

    This also serves a model of pairwise differences, because summing a linear function over a
    person's pairs gives the same order.
    """

    def score_images(self, batch: Sequence[ImageFeatures]) -> list[tuple[Scores, Scores]]:
        weights = self.fit_result.arrays["w"]
        scores = [
            (_stack_features(example, self.fit_result.features) * weights).sum(axis=1)
            for example in batch
        ]
        return [(image_scores, image_scores) for image_scores in scores]


@RANKERS.register("svr_person")
class SvrPerson(LinearRanker):
    """The papers' SVR-Person baseline."""

    @staticmethod
    def fit_weights(
        train: Sequence[ImageFeatures], val: Sequence[ImageFeatures], config: ConfigDict, seed: int
    ) -> FitResult:
        """Regresses each person's label on the concatenation of PersonRank's four features."""
        cues, notes = select_usable_cues(config.cues, train, config)
        important, others = _sample_rows(train, cues, seed)
        rows = np.vstack([important, others])
        # Each cue gets the same total variance, whether it has 7 features or 2,048.
        ends = np.cumsum([train[0].get_cue_features(cue).shape[1] for cue in cues])[:-1]
        scale = np.concatenate(
            [compute_feature_scale(part) for part in np.split(rows, ends, axis=1)]
        )
        return _fit_svr(rows, np.repeat([1.0, 0], len(others)), scale, cues, val, notes)


@RANKERS.register("vip")
class Vip(LinearRanker):
    """VIP (Mathialagan et al., 2015), whose features are partly reconstructed."""

    uses_configured_cues = False
    supported_fields = ("yaw", "confidence")
    setting_prefixes = ()

    @staticmethod
    def fit_weights(
        train: Sequence[ImageFeatures], val: Sequence[ImageFeatures], config: ConfigDict, seed: int
    ) -> FitResult:
        """Regresses the difference of two people's labels on the difference of their measures."""
        known = [name for name, field in _VIP_OPTIONAL_FIELDS.items() if has_field(field, train)]
        notes = [
            f"The {name} feature is left out, as the data has no {field}."
            for name, field in _VIP_OPTIONAL_FIELDS.items()
            if name not in known
        ]
        names = [*_VIP_MEASURES, *known]
        important, others = _sample_rows(train, names, seed)
        differences = important - others
        rows = np.vstack([differences, -differences])
        targets = np.repeat([1.0, -1], len(differences))
        return _fit_svr(rows, targets, compute_feature_scale(rows), names, val, notes)


def _stack_features(example: ImageFeatures, names: Sequence[str]) -> Rows:
    def get_column(name: str) -> np.ndarray:
        if name in PERSONRANK_CUES:
            return example.get_cue_features(name)
        if name not in _VIP_OPTIONAL_FIELDS:
            return example.measures[name]
        raw_values = example.measures[_VIP_OPTIONAL_FIELDS[name]]
        values = np.cos(np.radians(raw_values)) if name == "pose" else raw_values
        is_known = np.isfinite(values)  # unknown values are replaced by the image's average
        return np.where(is_known, values, values[is_known].mean() if is_known.any() else 0)

    return np.column_stack([get_column(name) for name in names])


def _sample_rows(
    train: Sequence[ImageFeatures], names: Sequence[str], seed: int
) -> tuple[Rows, Rows]:
    """Returns the features of important people, and of as many others from the same images."""
    important, others = [], []
    pairs = sample_pairs(train, _MAX_PAIRS, np.random.default_rng(seed))
    for index, important_indices, other_indices, _ in pairs:
        rows = _stack_features(train[index], names)
        important.append(rows[important_indices])
        others.append(rows[other_indices])
    return np.vstack(important), np.vstack(others)


def _fit_svr(
    rows: Rows,
    targets: np.ndarray,
    scale: np.ndarray,
    names: list[str],
    val: Sequence[ImageFeatures],
    notes: list[str],
) -> FitResult:
    from sklearn.svm import NuSVR  # late, as ranking does not need it

    scaled = (rows - rows.mean(axis=0)) / scale
    gram = scaled @ scaled.T  # far faster here than within libsvm

    def fit_weights(penalty: float) -> np.ndarray:
        svr = NuSVR(kernel="precomputed", C=penalty / len(rows)).fit(gram, targets)
        return svr.dual_coef_[0] @ scaled[svr.support_] / scale

    penalty, w = select_best_candidate(
        val,
        [(penalty, fit_weights(penalty)) for penalty in _PENALTIES],
        lambda fitted: (_stack_features(example, names) @ fitted[1] for example in val),
    )
    return FitResult(names, {"w": w}, {"C": penalty}, notes)
