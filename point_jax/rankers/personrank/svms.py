"""Fits PersonRank's SVMs on the train split, and selects their settings, h and c on validation."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from data_pipelines.utils.progress import create_progress_bar
from point_jax.rankers.fitted.base import FitResult
from point_jax.rankers.fitted.features import ImageFeatures
from point_jax.rankers.fitted.model_selection import (
    compute_feature_scale,
    sample_pairs,
    select_best_candidate,
    select_usable_cues,
)
from point_jax.rankers.personrank import edges
from point_jax.rankers.personrank.cues import Cue, compute_cue_scores
from point_jax.rankers.personrank.fusion import fit_fusion

Examples = Sequence[ImageFeatures]

_PENALTIES = (100.0, 1000.0)  # an SVM's C, times its number of rows
_DEPTH_WEIGHTS = (0.25, 0.0, 0.01, 0.03, 0.1, 1.0, 3.0)
_GAINS = (0.0003, 0.001, 0.003, 0.01, 0.03)
_MAX_PAIRS, _FOLD_COUNT = 6000, 3


def fit_personrank(train: Examples, val: Examples, config: ConfigDict, seed: int) -> FitResult:
    """Fits each cue and then their fusion. `config` is the `personrank` section."""
    names, notes = select_usable_cues(config.cues, train, config)
    fitter = _Fitter(train, config.alpha, seed)
    cues = [
        fitter.fit_cue(name, val, config.hyper_edges)
        for name in create_progress_bar("Fitting PersonRank", len(names), names, unit="cue")
    ]
    q = fitter.fit_fusion_weights(cues, val) if len(cues) > 1 else np.ones(1)
    arrays = {
        f"{cue.name}.{name}": array
        for cue in cues
        for name, array in (("w", cue.w), ("delta", cue.delta))
        if array is not None
    }
    choices = {cue.name: cue.choices for cue in cues} | {"alpha": config.alpha}
    return FitResult(names, arrays | {"q": q}, choices, notes)


class _Fitter:
    def __init__(self, examples: Examples, alpha: float, seed: int) -> None:
        self._examples, self._alpha, self._seed = examples, alpha, seed
        self._pairs = sample_pairs(examples, _MAX_PAIRS, np.random.default_rng(seed))

    def fit_cue(self, name: str, val: Examples, hyper_edges: bool) -> Cue:
        """Returns the best cue on `val`, selecting its messages first and then its hyper-edges."""

        def score_cue(cue: Cue) -> list[np.ndarray]:
            return [scores[:, 0] for scores in compute_cue_scores([cue], val, self._alpha)]

        def select_best(candidates: list[Cue]) -> Cue:
            return select_best_candidate(val, candidates, score_cue)

        if name == "attention":
            cue = select_best([Cue(name, choices={"c": c}) for c in _DEPTH_WEIGHTS])
        else:
            rows = self._collect_differences(name)
            weights = {penalty: _fit_svm(*rows, penalty) for penalty in _PENALTIES}
            cue = select_best(
                [
                    Cue(name, w, choices={"w_C": penalty, "h": h})
                    for penalty, w in weights.items()
                    for h in edges.MESSAGE_FUNCTIONS
                ]
            )
        if not hyper_edges:
            return cue
        rows = self._collect_contrasts(name)
        deltas = {penalty: _fit_svm(*rows, penalty) for penalty in _PENALTIES}
        return select_best(
            [
                Cue(name, cue.w, gain * delta, cue.choices | {"delta_C": penalty, "gain": gain})
                for penalty, delta in deltas.items()
                for gain in _GAINS
            ]
        )

    def fit_fusion_weights(self, cues: Sequence[Cue], val: Examples) -> edges.Weights:
        """Returns q, fitted on out-of-fold scores, as a cue with 2,048 features overfits."""
        held_out = self._compute_held_out_scores(cues)
        examples = [*(self._examples[index] for index in held_out), *val]
        scores = [*held_out.values(), *compute_cue_scores(cues, val, self._alpha)]
        return fit_fusion(scores, [example.record.is_important for example in examples])

    def _compute_held_out_scores(self, cues: Sequence[Cue]) -> dict[int, Any]:
        from sklearn.model_selection import GroupKFold  # late, as ranking does not need it

        sampled = np.array([index for index, *_ in self._pairs])
        groups = [self._examples[index].record.group or f"photo {index}" for index in sampled]
        if len(set(groups)) < _FOLD_COUNT:
            groups = sampled.tolist()
        if len(sampled) >= _FOLD_COUNT:
            folds = GroupKFold(_FOLD_COUNT).split(sampled, groups=groups)
        else:  # too few images to hold any out
            all_indices = np.arange(len(sampled))
            folds = [(all_indices, all_indices)]
        scores: dict[int, Any] = {}
        for train_indices, test_indices in folds:
            train = [self._examples[index] for index in sampled[train_indices]]
            fitter = _Fitter(train, self._alpha, self._seed)
            refitted = [fitter._refit_cue(cue) for cue in cues]
            examples = [self._examples[index] for index in sampled[test_indices]]
            fold_scores = compute_cue_scores(refitted, examples, self._alpha)
            scores.update(zip(sampled[test_indices], fold_scores, strict=True))
        return scores

    def _refit_cue(self, cue: Cue) -> Cue:
        if cue.w is not None:
            w = _fit_svm(*self._collect_differences(cue.name), cue.choices["w_C"])
            cue = dataclasses.replace(cue, w=w)
        if cue.delta is not None:
            delta = _fit_svm(*self._collect_contrasts(cue.name), cue.choices["delta_C"])
            cue = dataclasses.replace(cue, delta=cue.choices["gain"] * delta)
        return cue

    def _collect_differences(self, name: str) -> tuple[edges.Rows, edges.Rows]:
        """Returns the differences of important people from others, and between two others."""
        positive, negative = [], []
        for index, important, others, second_others in self._pairs:
            features = self._examples[index].get_cue_features(name)
            positive.append(features[important] - features[others])
            negative.append(features[second_others] - features[others])
        rows = np.vstack(positive), np.vstack(negative)
        return (np.abs(rows[0]), np.abs(rows[1])) if name == "appearance" else rows

    def _collect_contrasts(self, name: str) -> tuple[edges.Rows, edges.Rows]:
        """Returns the quadrant contrasts of important people, and those of other people."""
        positive, negative = [], []
        for index, important, others, _ in self._pairs:
            example = self._examples[index]
            features = example.get_cue_features(name)
            contrasts = edges.compute_quadrant_contrasts(features, example.record.boxes)
            positive.append(contrasts[important])
            negative.append(contrasts[others])
        return np.vstack(positive), np.vstack(negative)


def _fit_svm(positive: edges.Rows, negative: edges.Rows, penalty: float) -> edges.Weights:
    """Returns the normal of a linear SVM that separates the two sets, in the rows' own units."""
    from sklearn.exceptions import ConvergenceWarning  # late, as ranking does not need them
    from sklearn.svm import LinearSVC

    rows = np.vstack([positive, negative])
    scale = compute_feature_scale(rows)
    svm = LinearSVC(C=penalty / len(rows), dual=True, tol=0.01, random_state=0)
    # A fit that has not converged is still a candidate, and validation decides whether it is used.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm.fit((rows - rows.mean(axis=0)) / scale, np.arange(len(rows)) < len(positive))
    return svm.coef_[0] / scale
