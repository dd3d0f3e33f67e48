"""Determines which predictions of an earlier run of `predict` are still valid."""

import collections
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import UserError
from data_pipelines.utils import paths
from point_jax.detectors.annotations import MediaFiles
from point_jax.detectors.base import Detector
from point_jax.predicting.discovery import read_signature
from point_jax.predicting.journal import Journal
from point_jax.predicting.schema import Prediction, RankingFields, matches_record

_LOGGER = logging.getLogger(__name__)


class ResumeState(NamedTuple):
    """The progress of earlier runs, by the canonical path of each image or video.

    Attributes:
        completed: For each file whose predictions are valid, whether the file is reachable.
        partial_counts: The number of predictions of each unfinished video.
    """

    completed: dict[str, bool]
    partial_counts: dict[str, int]


def resume_journal(
    journal: Journal,
    media_files: MediaFiles,
    detector: Detector,
    add_fields: Callable[[Prediction], Prediction],
    get_options_digest: Callable[[Path], str],
) -> ResumeState:
    """Removes the predictions of files that failed or have changed, so that they are ranked again.

    An unreachable file, as on an unmounted disk, retains its prediction. The valid predictions of
    `media_files` pass through `add_fields`. A video's are valid only if their options digest
    matches.
    """
    requested = set(map(paths.canonicalize_path, media_files))
    completed: dict[str, bool] = {}
    partial_counts: collections.Counter[str] = collections.Counter()
    unrelated = []
    get_options_digest = functools.cache(get_options_digest)

    def is_valid(prediction: Prediction) -> bool:
        path = journal.resolve_path(prediction)
        key = paths.canonicalize_path(path)
        if "error" in prediction:
            return key not in requested and read_signature(path) is not None
        if key not in requested:
            unrelated.append(prediction["image"])
            return True
        signature = read_signature(path)
        if key in completed or signature not in (None, prediction.get("file")):
            return False
        if "frame" in prediction:
            if prediction.get("recipe") != get_options_digest(path) and signature is not None:
                return False
            partial_counts[key] += 1
            if prediction.get("last"):
                completed[key] = signature is not None
                del partial_counts[key]
            return True
        if signature is None or _has_same_people(detector, path, prediction):
            completed[key] = signature is not None
        return key in completed

    def update_prediction(prediction: Prediction) -> Prediction:
        key = paths.canonicalize_path(journal.resolve_path(prediction))
        return add_fields(prediction) if completed.get(key) else prediction

    journal.rewrite_predictions(
        update_prediction(prediction)
        for prediction in _follow_moves(journal, media_files)
        if is_valid(prediction)
    )
    if completed and not any(map(read_signature, media_files)):
        raise UserError(
            f"None of the images can be read, such as {next(iter(completed))}; is their disk "
            f"mounted? {journal.display_name} keeps its lines."
        )
    if unrelated:
        _LOGGER.info(
            f"{journal.display_name} keeps {len(unrelated)} lines of other images, such as "
            f"{unrelated[0]}."
        )
    return ResumeState(completed, dict(partial_counts))


def _follow_moves(journal: Journal, media_files: MediaFiles) -> Iterator[Prediction]:
    """Yields the predictions, redirecting that of a missing file to a copy among `media_files`.

    A copy has the same name and size. The prediction is dropped if the copy has its own.
    """
    names = {path.name for path in media_files}
    requested = set(map(paths.canonicalize_path, media_files))

    @functools.cache
    def index_copies() -> tuple[dict[tuple[str, str], Path], set[str]]:
        copies = {}
        for path in media_files:
            if signature := read_signature(path):
                copies[path.name, signature] = copies[path.name, _get_size(signature)] = path
        ranked = (path for path, prediction in journal.read_results() if "error" not in prediction)
        return copies, set(map(paths.canonicalize_path, ranked))

    for path, prediction in journal.read_results():
        signature = str(prediction.get("file") or "")
        is_candidate = (
            signature and path.name in names and paths.canonicalize_path(path) not in requested
        )
        if is_candidate and read_signature(path) is None:
            copies, ranked_keys = index_copies()
            size = _get_size(signature)
            copy = copies.get((path.name, signature)) or copies.get((path.name, size))
            if copy and paths.canonicalize_path(copy) in ranked_keys:
                continue
            if copy:
                prediction["image"] = journal.format_path(copy)
        yield prediction


def _get_size(signature: str) -> str:
    return signature.partition(" ")[0]


def _has_same_people(detector: Detector, path: Path, prediction: RankingFields) -> bool:
    try:
        record = detector.get_known_record(path, (prediction["width"], prediction["height"]))
    except UserError:
        return False
    return record is None or matches_record(prediction, record)
