"""Joins an output of `predict` to the annotations of the same images."""

import json
from collections.abc import Iterator
from pathlib import Path

from data_pipelines.datasets.dataset import Split
from data_pipelines.records import Record
from point_jax.predicting.journal import read_base_directory
from point_jax.predicting.schema import ImagePrediction


def join_predictions(
    predictions_path: Path, split: Split
) -> Iterator[tuple[Record, ImagePrediction]]:
    """Yields each record of `split` with its prediction, whose `image` is made absolute."""
    directory = read_base_directory(predictions_path)
    predictions = [json.loads(line) for line in predictions_path.read_text().splitlines()]
    predictions = [
        prediction | {"image": str(directory / prediction["image"])} for prediction in predictions
    ]
    for record in split:
        (prediction,) = (
            prediction
            for prediction in predictions
            if prediction["image"].endswith(f"/{record.name}")
        )
        yield record, prediction
