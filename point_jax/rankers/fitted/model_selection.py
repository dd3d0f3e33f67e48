"""Samples training pairs, and selects among fitted candidates on validation images."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from data_pipelines.errors import MissingFieldError
from point_jax import metrics
from point_jax.config import PERSONRANK_CUES
from point_jax.rankers.fitted.deep import DEEP_CUES
from point_jax.rankers.fitted.features import ImageFeatures

Candidate = TypeVar("Candidate")
Indices = Int[np.ndarray, " pairs"]

_MAX_PAIRS_PER_IMAGE = 12


def sample_pairs(
    examples: Sequence[ImageFeatures], max_count: int, rng: np.random.Generator
) -> list[tuple[int, Indices, Indices, Indices]]:
    """Samples up to `max_count` triples of an important person and two unimportant ones.

    The result has an entry for each image, with its index and three arrays of person indices. Every
    image contributes about equally, so that a crowd does not outweigh a portrait.
    """
    usable = [index for index, example in enumerate(examples) if is_informative(example)]
    per_image_count = min(max(max_count // len(usable), 1), _MAX_PAIRS_PER_IMAGE)
    samples = []
    for index in rng.permutation(usable)[:max_count].tolist():
        labels = examples[index].record.is_important
        unimportant = np.flatnonzero(~labels)
        others = rng.permutation(unimportant)[:per_image_count]
        important = rng.choice(np.flatnonzero(labels), len(others))
        samples.append((index, important, others, rng.choice(unimportant, len(others))))
    return samples


def is_informative(example: ImageFeatures) -> bool:
    """Returns whether an image has both an important and an unimportant person."""
    return 0 < example.record.is_important.sum() < len(example)


def compute_feature_scale(rows: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, " width"]:
    """Returns a divisor for each column that equalizes the variances, for rows of norm near 1."""
    variance = rows.var(axis=0, dtype=np.float64)
    floor = 1e-3 * np.median(variance) + 1e-12  # so that a near-constant column is not amplified
    return np.sqrt((variance + floor) * rows.shape[1])


def select_best_candidate(
    examples: Sequence[ImageFeatures],
    candidates: Iterable[Candidate],
    compute_scores: Callable[[Candidate], Iterable[np.ndarray]],
) -> Candidate:
    """Returns the candidate with the highest mAP on `examples`. In a tie, the first wins."""

    def sum_average_precision(candidate: Candidate) -> float:
        return sum(
            metrics.compute_average_precision(metrics.evaluate_image(example.record, scores))
            for example, scores in zip(examples, compute_scores(candidate), strict=True)
        )

    return max(candidates, key=sum_average_precision)


def has_field(field: str, examples: Sequence[ImageFeatures]) -> bool:
    """Returns whether anyone in `examples` has a value for `field`, one of `PERSON_FIELDS`."""
    return any(np.isfinite(example.measures[field]).any() for example in examples)


def describe_weights(weights: str) -> str:
    """Returns a name for `weights` without any local directory, as notes may be shared."""
    if weights == "imagenet":
        return "ImageNet"
    is_file = weights.endswith(".safetensors") or Path(weights).is_absolute()
    return Path(weights).name if is_file else weights


def select_usable_cues(
    requested: Sequence[str], train: Sequence[ImageFeatures], config: ConfigDict
) -> tuple[list[str], list[str]]:
    """Returns the `requested` cues that the data allows, and notes on departures from the paper."""
    cues = [cue for cue in PERSONRANK_CUES if cue in requested]
    notes = []
    if "attention" in cues and not has_field("yaw", train):
        cues.remove("attention")
        notes.append("The attention cue is left out, as the data has no yaw.")
        if not cues:
            raise MissingFieldError("the attention cue needs a yaw, and the data has none")
    weights = describe_weights(config.weights)
    if "action" in cues:
        action_weights = describe_weights(config.action_weights)
        description = (
            f"the weights {action_weights}"
            if action_weights
            else f"{weights} weights, not the paper's from UCF-101"
        )
        notes.append(f"The action cue takes {description}.")
    if set(DEEP_CUES) & set(cues) and (weights, config.trunk) != ("ImageNet", "resnet50"):
        notes.append(f"The deep features come from a {config.trunk} with {weights} weights.")
    return cues, notes
