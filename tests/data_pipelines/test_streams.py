"""Tests of the helpers for lazy pipelines."""

import itertools

import pytest

from data_pipelines.utils.streams import apply_stage


@pytest.mark.parametrize(
    "stage",
    [lambda items: list(items)[1:], lambda items: itertools.islice(items, 1)],
    ids=["drops a result", "stops reading"],
)
def test_a_stage_that_yields_too_few_results_raises(stage):
    with pytest.raises(ValueError, match="fewer results"):
        list(apply_stage(stage, [("a", 1), ("b", 2)]))
