"""Scores a ranker or a file of predictions on a split, in one process or several."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.opening import ReadOptions, open_dataset
from data_pipelines.datasets.synthetic import SYNTHETIC_MODEL_WARNING
from data_pipelines.errors import MissingFieldError, UserError
from data_pipelines.records import Record, StoredSplits
from data_pipelines.utils import files
from data_pipelines.utils.paths import parse_path
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import apply_stage, raise_first_error
from point_jax import metrics
from point_jax.detectors import imputation
from point_jax.detectors.base import UnavailableDetectorError
from point_jax.detectors.factory import DetectorFactory, DisabledDetectorFactory
from point_jax.rankers.base import Ranker, TrainedOn
from point_jax.results import Ranking
from point_jax.runtime import devices, distributed
from point_jax.scoring import prediction_files
from point_jax.store.loading import get_reading_config, load_ranker, read_model_splits

_LOGGER = logging.getLogger(__name__)


__all__ = ["evaluate"]


def evaluate(
    data: str,
    split: str = "test",
    *,
    model: str | None = None,
    predictions: str | None = None,
    output: str | None = None,
    config: ConfigDict | None = None,
    detect: bool = False,
    detector: Sequence[str] = (),
    dtype: str = "auto",
) -> dict[str, Any]:
    """Runs the `evaluate` command.

    Args:
        data: The dataset's directory or annotation file, or "scenes".
        split: "train", "val" or "test".
        model: The model to score.
        predictions: Instead of `model`, a file with a JSON line per image.
        output: A JSON file to write the results to.
        config: The options for reading the data. The default is those of the model's training.
        detect: Whether the model ranks detected people instead of the annotated ones.
        detector: Local copies of the detectors' weights. They imply `detect`, unless the model also
            runs a detector on annotated people.
        dtype: The precision of the model's features, as `point_jax.load` takes it.

    Returns:
        The results, such as `mAP`.

    Raises:
        UserError: The data, the model, the predictions or `output` cannot be used.
    """
    with distributed.synchronize_errors():
        if output:
            _check_output(files.resolve_output_path(output))
        ranker = None
        if model is not None:
            detectors = create_detector_factory(data, detector)
            ranker = load_ranker(model, config, dtype=dtype, detectors=detectors)
        if ranker is None and (detect or detector):
            raise UserError("--predictions has its people already; leave out the detector's flag.")
        if ranker is None and dtype != "auto":
            raise UserError("--predictions has its scores already; leave out --dtype.")
    dataset = open_distributed_dataset(
        data, (config or get_reading_config(model)).data, read_model_splits(model)
    )
    if ranker is None:
        image_results, notes, missing_count = prediction_files.score_prediction_file(
            parse_path(predictions or ""), dataset, split
        )
        results = build_results(image_results, dataset, split, notes)
        results["images_missing"] = missing_count
    else:
        if ranker.uses_devices:
            _LOGGER.info(devices.describe_devices())
        detect = detect or (bool(detector) and not (ranker.detects or ranker.needs))
        results = score_ranker(ranker, dataset, split, detect=detect)
    for note in results["notes"]:
        _LOGGER.info(f"Note: {note}")
    if output and distributed.is_leader():
        files.write_json(files.resolve_output_path(output), results)
    return results


def open_distributed_dataset(
    path: str, options: ReadOptions, stored_splits: StoredSplits | None = None
) -> Dataset:
    """Prepares the dataset on the leader, and then opens it with the same splits on the others."""
    leader_splits = None
    with distributed.synchronize_errors():
        if distributed.is_leader():
            dataset = open_dataset(path, options, stored_splits=stored_splits)
            leader_splits = (dataset.digest, dataset.split_overrides)
    stored_splits = StoredSplits(*distributed.all_gather(leader_splits)[0])
    with distributed.synchronize_errors():
        if not distributed.is_leader():
            dataset = open_dataset(path, options, stored_splits=stored_splits)
    if len(set(distributed.all_gather(dataset.digest))) > 1:
        raise UserError(f"The processes find different annotations at {path}; give all the same.")
    return dataset


def create_detector_factory(data: str, sources: Sequence[str] = ()) -> DetectorFactory:
    """Returns the detectors for the dataset `data`. The synthetic scenes have none by default."""
    is_disabled = data == "scenes" and not sources
    return DisabledDetectorFactory() if is_disabled else DetectorFactory(sources)


def score_ranker(
    ranker: Ranker,
    dataset: Dataset,
    split: str,
    on_ranked: Callable[[int, Ranking], None] | None = None,
    *,
    detect: bool = False,
) -> dict[str, Any]:
    """Ranks each image that has an important person, and returns the results.

    Args:
        ranker: What to score. Test images that it was trained on are left out.
        dataset: The dataset. Processes share its images.
        split: "train", "val" or "test".
        on_ranked: Is called with the index and the ranking of each of this process's images.
        detect: Whether to rank the people whom the ranker's detector finds. An important person
            whom it does not find is a miss.
    """
    image_results, notes = score_images(ranker, dataset, split, on_ranked, detect=detect)
    return build_results(image_results, dataset, split, notes)


def score_images(
    ranker: Ranker,
    dataset: Dataset,
    split: str,
    on_ranked: Callable[[int, Ranking], None] | None = None,
    *,
    detect: bool = False,
) -> tuple[list[metrics.ImageResult], list[str]]:
    """Like `score_ranker`, but returns each image's result, and the notes for the reader."""
    records = dataset.get_split(split)
    shard = slice(distributed.get_process_index(), None, distributed.get_process_count())
    indices = records.labelled_indices[shard]
    if ranker.takes_clips:
        indices = list(itertools.chain(*records.group_by_clip()[shard]))
    rows: list[Any] = []
    if detect:
        detector = ranker.detectors.get_detector_for_ranker(ranker.box_kind)
        notes = [*ranker.notes, f"The people are those found by {detector.origin}."]
    else:
        missing_fields, notes = _find_fields_to_impute(ranker, dataset, split)
        notes += _build_notes(ranker, dataset, split)
    if ranker.is_synthetic and not dataset.synthetic:
        notes.append(SYNTHETIC_MODEL_WARNING)

    def rank_records(inputs: Iterable[Record]) -> Iterator[Ranking]:
        people: Iterable[Record | UserError]
        if detect:
            people = detector.detect_each(inputs, ranker.scale_needed)
        else:
            people = imputation.impute_missing_fields(
                inputs, missing_fields, dataset.box_kind, ranker.detectors, ranker.scale_needed
            )
        return raise_first_error(ranker.rank_each(people))

    with distributed.synchronize_errors():
        pairs = (((index, record), record) for index in indices for record in [records[index]])
        ranked = apply_stage(rank_records, pairs)
        progress = create_progress_bar(f"Scoring {split}", len(indices), ranked)
        for (index, record), ranking in progress:
            labels = None
            if detect:
                labels = prediction_files.transfer_labels(
                    ranking.boxes, str(detector.finds), record, dataset.box_kind
                )
            image_result = metrics.evaluate_image(record, ranking.logits, labels)
            rows.append([index, image_result.hits.tolist(), *dataclasses.astuple(image_result)[1:]])
            if on_ranked:
                on_ranked(index, ranking)
    image_results = [metrics.ImageResult(np.zeros(0, bool), important_count=0)] * len(records)
    for index, hits, *rest in itertools.chain.from_iterable(distributed.all_gather(rows)):
        image_results[index] = metrics.ImageResult(np.array(hits, bool), *rest)

    if split == "test":
        unseen_indices = find_unseen_test_images(ranker.trained_on, dataset)
        image_results = [image_results[index] for index in unseen_indices]
        if len(image_results) < len(records):
            excluded_count = len(records) - len(image_results)
            notes.append(
                f"Left out {excluded_count} test images that the model was trained or chosen on."
            )
    return image_results, notes


def find_unseen_test_images(trained_on: TrainedOn, dataset: Dataset) -> list[int]:
    """Returns the indices of the test images that a model and its ancestors have not seen."""
    excluded = trained_on.photos
    if trained_on.annotations == dataset.digest:
        # The papers' splits repeat images, and are not modified.
        excluded -= dataset.get_train_val_digests()
    test = dataset.get_split("test")
    unseen = [index for index, digest in enumerate(test.content_digests) if digest not in excluded]
    if set(unseen).isdisjoint(test.labelled_indices):
        raise UserError(
            f"The model, or one that it started from, was trained on the test images of "
            f"{dataset.path}; give others."
        )
    return unseen


def build_results(
    image_results: list[metrics.ImageResult], dataset: Dataset, split: str, notes: list[str]
) -> dict[str, Any]:
    metadata = {"split": split, "synthetic": dataset.synthetic, "notes": notes}
    return metadata | metrics.summarize_results(image_results)


def _find_fields_to_impute(
    ranker: Ranker, dataset: Dataset, split: str
) -> tuple[list[str], list[str]]:
    """Returns the fields that `ranker` needs and a detector must provide, and notes on them."""
    records = dataset.get_split(split)
    missing_fields = [field for field in ranker.needs if records.missing_counts[field]]
    notes = []
    for field in missing_fields:
        problem = (
            f"the method needs each person's {field}, which {records.missing_counts[field]} of the "
            f"{records.person_count} people in the {split} split lack"
        )
        if records.missing_counts[field] < records.person_count:
            raise MissingFieldError(problem)
        kind = imputation.get_detector_kind(field, dataset.box_kind)
        try:
            imputation.check_available(ranker.detectors, kind)
        except UnavailableDetectorError as error:
            raise MissingFieldError(f"{problem}, and no detector gave it: {error}") from None
        notes.append(f"The {field} is from the {kind} detector, as the data has none.")
    return missing_fields, notes


def _build_notes(ranker: Ranker, dataset: Dataset, split: str) -> list[str]:
    """Returns the caveats of results on the annotated people."""
    records = dataset.get_split(split)
    notes = list(ranker.notes)
    if ranker.box_kind not in (None, dataset.box_kind):
        notes.append(
            f"The model was trained on {ranker.box_kind} boxes, and {dataset.path} has "
            f"{dataset.box_kind} boxes; these scores measure that transfer. With --detect, it "
            "ranks its own kind."
        )
    for field in ranker.uses:
        if records.missing_counts[field]:
            notes.append(
                f"The model uses each person's {field}, and does without it for the "
                f"{records.missing_counts[field]} of {records.person_count} people who lack it."
            )
    return notes


def _check_output(file: Path) -> None:
    """Raises `UserError` if `file` exists and was not written by `evaluate`."""
    if file.suffix.lower() not in ("", ".json") and not file.exists():
        raise UserError(f"--output is {file}, but the results are JSON; name a .json file.")
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return
    content = files.read_json(file) if file.is_file() else None
    if not (isinstance(content, dict) and "mAP" in content and "best_step" not in content):
        raise UserError(f"{file} exists and is not an earlier evaluation; choose another --output.")
