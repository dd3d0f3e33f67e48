"""Streams images through a detector and a ranker, decoding each only once."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipelines import images
from data_pipelines.boxes import get_box_sizes
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.formats.box_kinds import resolve_box_kind
from data_pipelines.records import Record
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.streams import apply_stage
from point_jax.detectors.annotations import make_empty_record
from point_jax.detectors.base import Detector
from point_jax.predicting.discovery import read_signature
from point_jax.predicting.journal import Journal
from point_jax.predicting.outputs.base import Output
from point_jax.predicting.schema import ErrorPrediction, Prediction, serialize_ranking
from point_jax.rankers.base import Ranker

_LOGGER = logging.getLogger(__name__)


class _Source(NamedTuple):
    """An image file, and its signature from before it was read."""

    path: Path
    signature: str | None


def predict_images(
    image_files: Sequence[Path],
    detector: Detector,
    ranker: Ranker,
    journal: Journal,
    outputs: Sequence[Output],
) -> Iterator[Prediction]:
    """Yields each image's prediction, in order, and passes each decoded image to `outputs`."""
    sources = (_Source(path, read_signature(path)) for path in image_files)
    detect = functools.partial(detector.detect_each, scale_needed=ranker.scale_needed)
    detected = apply_stage(detect, ((source, make_empty_record(source.path)) for source in sources))
    if outputs:
        detected = _notify_outputs(detected, ranker, outputs)
    # The context has no pixels, as many images may be in flight.
    inputs = (((source, _drop_pixels(record)), record) for source, record in detected)
    known_kinds = (detector.finds, ranker.box_kind)
    unreported_fields = set(ranker.uses)
    for ((path, signature), record), ranking in apply_stage(ranker.rank_each, inputs):
        if isinstance(record, Record):
            unreported_fields -= _log_missing_fields(record, unreported_fields)
        if signature != read_signature(path):
            ranking = PhotoError(f"{path} changed while it was ranked; run the command again.")
        name = journal.format_path(path)
        if isinstance(record, UserError) or isinstance(ranking, UserError):
            yield ErrorPrediction(image=name, error=str(ranking))
        else:
            box_kind = resolve_box_kind(known_kinds, get_box_sizes(ranking.boxes))
            ranking = dataclasses.replace(ranking, box_kind=box_kind)
            yield serialize_ranking(name, record, ranking) | {"file": signature}


def _notify_outputs(
    detected: Iterable[tuple[_Source, Record | UserError]],
    ranker: Ranker,
    outputs: Sequence[Output],
) -> Iterator[tuple[_Source, Record | UserError]]:
    """Decodes each image in a thread pool, and passes it to `outputs` there."""

    def decode_image(item: tuple[_Source, Record | UserError]) -> Record | UserError:
        source, record = item
        if isinstance(record, Record):
            record = images.attach_decoded_image(record, ranker.scale_needed)
            for output in outputs:
                output.on_image_decoded(*source, record)
        return record

    decode_images = functools.partial(map_in_threads, decode_image)
    return apply_stage(decode_images, ((item[0], item) for item in detected))


def _drop_pixels(record: Record | UserError) -> Record | UserError:
    return dataclasses.replace(record, image=b"") if isinstance(record, Record) else record


def _log_missing_fields(record: Record, fields: set[str]) -> set[str]:
    missing = {field for field in fields if np.isnan(record.get_numeric_field(field)).any()}
    for field in missing:
        _LOGGER.info(f"Note: the model uses {field}, and does without it where it is not given.")
    return missing
