"""Tests the ranking metrics against hand-computed values."""

import numpy as np
import pytest

from point_jax.metrics import (
    ImageResult,
    compute_average_precision,
    sort_labels_by_score,
    summarize_results,
)


def make_image_result(hits, important_count=None, **tags):
    return ImageResult(
        np.array(hits, bool), sum(hits) if important_count is None else important_count, **tags
    )


@pytest.mark.parametrize(
    ("case", "trapezoidal", "standard"),
    [
        (make_image_result([1]), 1, 1),
        (make_image_result([0, 1, 0]), 1 / 4, 1 / 2),
        (make_image_result([0, 0, 0, 0, 1]), 1 / 10, 1 / 5),
        (make_image_result([1, 1, 0]), 1, 1),
        (make_image_result([1, 0, 1]), (1 + (1 / 2 + 2 / 3) / 2) / 2, (1 + 2 / 3) / 2),
        (make_image_result([0, 1, 1]), (1 / 4 + (1 / 2 + 2 / 3) / 2) / 2, (1 / 2 + 2 / 3) / 2),
        (make_image_result([1, 0], important_count=2), 1 / 2, 1 / 2),
        (make_image_result([], important_count=1), 0, 0),
    ],
)
def test_average_precision_matches_hand_computed_values(case, trapezoidal, standard):
    assert compute_average_precision(case) == pytest.approx(trapezoidal)
    assert compute_average_precision(case, trapezoidal=False) == pytest.approx(standard)


def test_average_precision_equals_area_under_precision_recall_curve():
    for hits in np.random.default_rng(0).random((50, 30)) < 0.3:
        cumulative_hits = hits.cumsum()
        area = np.trapezoid(
            [1, *cumulative_hits / np.arange(1, 31)], [0, *cumulative_hits / cumulative_hits[-1]]
        )
        assert compute_average_precision(make_image_result(hits)) == pytest.approx(area)


@pytest.mark.parametrize("important_index", range(3))
def test_tied_scores_rank_important_person_last(important_index):
    hits = sort_labels_by_score(np.array([0.5, 0.5, 0.5, 0.1]), np.arange(4) == important_index)
    assert hits.tolist() == [False, False, True, False]


def test_summary_reports_map_cmc_and_per_event_metrics():
    results = summarize_results(
        [
            make_image_result([1, 0], event="1"),
            make_image_result([0, 1, 0], event="1"),
            make_image_result([0, 0, 1], event="2"),
            make_image_result([0], important_count=1, event="2"),
            make_image_result([0, 0], event="3"),
        ]
    )
    assert results["mAP"] == pytest.approx(100 * (1 + 1 / 4 + 1 / 6) / 4)
    assert results["mAP_standard"] == pytest.approx(100 * (1 + 1 / 2 + 1 / 3) / 4)
    assert (results["rank1"], results["cmc"]) == (25, [25, 50, 75])
    assert (results["images"], results["images_without_important"]) == (4, 1)
    assert list(results["by_event"]) == ["1", "2"]
    assert results["by_event"]["1"] == {"mAP": 62.5, "mAP_standard": 75, "rank1": 50, "images": 2}


def test_confidence_interval_resamples_groups():
    def compute_interval(hit_group, miss_group):
        image_results = [
            make_image_result([1], group=hit_group),
            make_image_result([0], 1, group=miss_group),
        ] * 200
        return summarize_results(image_results)["mAP_interval"]

    assert compute_interval("", "") == pytest.approx([50 - 1.96 * 2.5, 50 + 1.96 * 2.5], abs=0.5)
    assert compute_interval("a", "b") == [0, 100]
    assert compute_interval("a", "a") is None
