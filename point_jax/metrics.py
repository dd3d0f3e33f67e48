"""The papers' mean average precision, and related metrics."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from data_pipelines.records import Record

_BOOTSTRAP_SAMPLE_COUNT = 2000


@dataclasses.dataclass(frozen=True)
class ImageResult:
    """A method's result on one image.

    Attributes:
        hits: Whether each ranked person is important, from rank 1 down.
        important_count: The number of important people, including any that were not detected.
    """

    hits: Bool[np.ndarray, " ranked"]
    important_count: int
    event: str = ""
    group: str = ""


def sort_labels_by_score(
    scores: Float[np.ndarray, " people"], labels: Bool[np.ndarray, " people"]
) -> Bool[np.ndarray, " people"]:
    """Returns the labels, highest score first. In a tie, important people come last."""
    return labels[np.lexsort((labels, -scores))]


def evaluate_image(
    record: Record,
    scores: Float[np.ndarray, " ranked"],
    labels: Bool[np.ndarray, " ranked"] | None = None,
) -> ImageResult:
    """Returns the result of one image. Pass `labels` if the scored people are not the record's."""
    hits = sort_labels_by_score(scores, record.is_important if labels is None else labels)
    return ImageResult(hits, int(record.is_important.sum()), record.event, record.group)


def compute_average_precision(result: ImageResult, *, trapezoidal: bool = True) -> float:
    """Returns the area under the precision–recall curve.

    The papers sum trapezoids, starting from precision 1 at recall 0. With one important person at
    rank r > 1 that gives 1/(2r), whereas the usual AP is 1/r.
    """
    precision = np.cumsum(result.hits) / np.arange(1, len(result.hits) + 1)
    if trapezoidal:
        precision = (np.append(1, precision)[:-1] + precision) / 2
    return float(precision[result.hits].sum() / result.important_count)


def summarize_results(results: Sequence[ImageResult]) -> dict[str, Any]:
    """Returns the results, in percent, over the images that have an important person."""
    scored = [result for result in results if result.important_count]
    # Sorting by length first puts numbered events in numerical order.
    event_names = {result.event for result in scored} - {""}
    events = sorted(event_names, key=lambda event: (len(event), event))
    max_rank = max(1, *(len(result.hits) for result in scored))
    first_hits = [result.hits.argmax() for result in scored if result.hits.any()]
    cmc = np.bincount(np.array(first_hits, int), minlength=max_rank).cumsum() / len(scored)
    return _compute_means(scored) | {
        **_compute_interval(scored, _compute_percentages(scored)),
        "images_without_important": len(results) - len(scored),
        "cmc": (100 * cmc).tolist(),
        "by_event": {
            event: _compute_means([result for result in scored if result.event == event])
            for event in events
        },
    }


def compare_results(
    results: Sequence[ImageResult], baseline: Sequence[ImageResult]
) -> dict[str, Any]:
    """Returns the `baseline`'s mAP on the same images, and the paired gain with its interval."""
    scored, scored_baseline = (
        [result for result in items if result.important_count] for items in (results, baseline)
    )
    baseline_percentages = _compute_percentages(scored_baseline)
    gains = _compute_percentages(scored) - baseline_percentages
    return {
        "mAP": float(baseline_percentages.mean()),
        "gain": float(gains.mean()),
        "gain_interval": _compute_interval(scored, gains)["mAP_interval"],
    }


def format_parent_comparison(parent: Mapping[str, Any]) -> str:
    """Returns one line that says whether a fine-tuned model beats its `parent` of the results."""
    low, high = parent["gain_interval"] or (-math.inf, math.inf)
    verdict = "is not clearly better or worse than"
    if low > 0 or high < 0:
        verdict = "beats" if low > 0 else "is worse than"
    interval = f" (95% interval {low:+.1f} to {high:+.1f})" if parent["gain_interval"] else ""
    return (
        f"The model {verdict} its parent, {parent['model']}, whose test mAP is "
        f"{parent['mAP']:.1f}: the difference is {parent['gain']:+.1f}{interval}."
    )


def format_summary(results: Mapping[str, Any]) -> str:
    """Returns the main results as one line of text."""
    line = f"{results['split']} mAP {results['mAP']:.1f}"
    interval = results["mAP_interval"]
    if interval:
        line += f" (95% interval {interval[0]:.1f} to {interval[1]:.1f})"
    line += f", rank-1 {results['rank1']:.1f}, on {results['images']}"
    return line + (" synthetic scenes" if results["synthetic"] else " images")


def _compute_means(results: Sequence[ImageResult]) -> dict[str, Any]:
    def to_percent(values: Sequence[Any]) -> float:
        return 100 * float(np.mean(values))

    return {
        "mAP": to_percent([compute_average_precision(result) for result in results]),
        "mAP_standard": to_percent(
            [compute_average_precision(result, trapezoidal=False) for result in results]
        ),
        "rank1": to_percent([result.hits[:1].any() for result in results]),
        "images": len(results),
    }


def _compute_percentages(results: Sequence[ImageResult]) -> Float[np.ndarray, " images"]:
    return np.array([100 * compute_average_precision(result) for result in results])


def _compute_interval(
    results: Sequence[ImageResult], values: Float[np.ndarray, " images"]
) -> dict[str, Any]:
    """Returns a 95% bootstrap interval of the mean of `values`, resampling whole groups."""
    names = [
        f"group {result.group}" if result.group else f"image {index}"
        for index, result in enumerate(results)
    ]
    _, unit_indices = np.unique(names, return_inverse=True)
    totals = np.bincount(unit_indices, values)
    sizes = np.bincount(unit_indices)
    rng = np.random.default_rng(0)
    samples = (rng.integers(len(sizes), size=len(sizes)) for _ in range(_BOOTSTRAP_SAMPLE_COUNT))
    means = [totals[sample].sum() / sizes[sample].sum() for sample in samples]
    return {
        "mAP_interval": np.percentile(means, [2.5, 97.5]).tolist() if len(sizes) > 1 else None,
        "interval_over": "groups" if any(result.group for result in results) else "images",
        "interval_units": len(sizes),
    }
