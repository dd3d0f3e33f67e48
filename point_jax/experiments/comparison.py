"""The papers' Table 1: fits the baselines, and scores every method and model on the test split."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.errors import MissingFieldError, UserError
from data_pipelines.utils import files
from point_jax import metrics
from point_jax.config import READING_SETTINGS
from point_jax.configs import read_config
from point_jax.detectors.factory import DetectorFactory
from point_jax.experiments import comparison_page
from point_jax.experiments.methods import list_baselines
from point_jax.rankers.base import RANKERS, Ranker, TrainedOn
from point_jax.rankers.fitted.base import FittedRanker
from point_jax.rankers.fitted.dataset import FeatureDataset
from point_jax.results import Ranking
from point_jax.runtime import compilation_cache, devices
from point_jax.scoring import visualization
from point_jax.scoring.evaluator import create_detector_factory, score_ranker
from point_jax.store.loading import (
    contains_model,
    get_reading_config,
    load_model_info,
    load_ranker,
    load_stored_model,
    read_model_splits,
)
from point_jax.store.model import ModelInfo, build_stored_model, write_model
from point_jax.training.sources import IMAGES_KEY, hash_images

_LOGGER = logging.getLogger(__name__)

_RESULTS_FILE, _PAGE_FILE = "results.json", "results.md"
_CURVES_FILE, _TOP1_FILE = "cmc.png", "picks.png"
_OUTPUT_FILES = (_RESULTS_FILE, _PAGE_FILE, _CURVES_FILE, _TOP1_FILE)
_DATA_FILE = "data.json"  # identifies the data of the results
_VISUALIZED_IMAGE_COUNT = 8
_MIN_TIMED_SECONDS = 30  # a shorter pass is repeated, to exclude compilation


def get_default_config(data: str, models: Sequence[str]) -> ConfigDict:
    """Returns the paper's settings, with the data read and split as for the first model."""
    if data == "scenes":  # ResNet-50 would take half an hour, and be no more accurate
        return read_config("demo")
    return get_reading_config(models[0] if models else None)


def compare_methods(
    config: ConfigDict,
    directory: Path,
    models: Sequence[str] = (),
    methods: Sequence[str] | None = None,
    chunk: int | None = None,
    detector: Sequence[str] = (),
) -> str:
    """Runs the `compare` command, and returns the results as Markdown."""
    known = list_baselines()
    uses_all_methods = methods is None
    methods = known if methods is None else methods
    for name in methods:
        if name not in known:
            raise UserError(f"There is no method {name!r}; choose from {', '.join(known)}.")
    if not (methods or models):
        raise UserError("There is nothing to compare; name some --methods, or a --model.")
    compilation_cache.enable_cache()
    detectors = create_detector_factory(config.data.path, detector)
    rankers = {
        name: load_ranker(model, config, chunk, detectors=detectors)
        for name, model in _name_models(models, methods).items()
    }
    stored_splits = read_model_splits(models[0] if models else None)
    dataset = open_dataset(config.data.path, config.data, stored_splits=stored_splits)
    data_digests = {"annotations": dataset.digest, IMAGES_KEY: hash_images(dataset)}
    _check_output_directory(directory, data_digests)
    if rankers or any(RANKERS.load_all()[name].uses_devices for name in methods):
        _LOGGER.info(devices.describe_devices())

    if uses_all_methods and dataset.get_split("test").missing_counts["confidence"]:
        # max_confidence then runs a detector, and duplicates one of these methods.
        redundant = "max_face" if dataset.box_kind == "face" else "max_pedestrian"
        methods = [name for name in methods if name != redundant]
    runner = _Runner(dataset, config, directory, detectors)
    results, sample_rankings = {}, {}
    for name in [*dict.fromkeys(methods), *rankers]:
        try:
            results[name], sample_rankings[name] = runner.evaluate_method(name, rankers.get(name))
            _LOGGER.info(f"{name}: {metrics.format_summary(results[name])}")
        except MissingFieldError as error:
            results[name] = {"skipped": str(error).rstrip(".")}
            _LOGGER.info(f"{name} is skipped: {results[name]['skipped']}.")

    _archive_previous_results(directory, results, data_digests)
    data = "the synthetic scenes" if dataset.synthetic else dataset.path
    page = comparison_page.format_page(results, data)
    samples = [dataset.get_split("test")[index] for index in runner.sample_indices]
    files.write_json(directory / _DATA_FILE, data_digests)
    files.write_json(directory / _RESULTS_FILE, results)
    files.write_text(directory / _PAGE_FILE, page)
    files.write_image(directory / _CURVES_FILE, comparison_page.plot_cmc_curves(results, data))
    top1_grid = visualization.draw_top1_grid(samples, sample_rankings)
    files.write_image(directory / _TOP1_FILE, top1_grid)
    _LOGGER.info(
        f"Wrote {_RESULTS_FILE}, {_PAGE_FILE}, {_CURVES_FILE} and {_TOP1_FILE} to {directory}"
    )
    return page


class _Runner:
    """Scores methods on the test split. `sample_indices` are the images to visualize."""

    def __init__(
        self, dataset: Dataset, config: ConfigDict, directory: Path, detectors: DetectorFactory
    ) -> None:
        self._detectors = detectors
        self._dataset = dataset
        self._config = config
        self._directory = directory
        self._feature_datasets: dict[tuple[str, ...], FeatureDataset] = {}
        self.sample_indices = dataset.get_split("test").sample_evenly(_VISUALIZED_IMAGE_COUNT)

    def evaluate_method(
        self, name: str, trained_ranker: Ranker | None
    ) -> tuple[dict[str, Any], list[Ranking]]:
        """Returns the results of a model or of the method `name`, and its sample rankings."""
        method = RANKERS.find_class(name)
        if trained_ranker is None and method and issubclass(method, FittedRanker):
            ranker, extraction_seconds = self._fit_method(name, method)
            results, sample_rankings, seconds = self._score_timed(ranker)
            seconds += extraction_seconds
        else:
            ranker = trained_ranker or load_ranker(name, detectors=self._detectors)
            results, sample_rankings, seconds = self._score_timed(ranker)
            if seconds < _MIN_TIMED_SECONDS:
                _, _, seconds = self._score_timed(ranker)
        image_count = len(self._dataset.get_split("test").labelled_indices)
        return results | {"images_per_second": image_count / seconds}, sample_rankings

    def _fit_method(self, name: str, method: type[FittedRanker]) -> tuple[Ranker, float]:
        """Fits and stores a method. Returns its ranker and the test split's extraction time."""
        dataset, config = self._dataset, self._config
        method.check_data(dataset)
        cues = method.fixed_cues or (
            tuple(config.personrank.cues) if method.uses_configured_cues else ()
        )
        key = (*cues, *method.supported_fields)
        if key not in self._feature_datasets:
            self._feature_datasets[key] = FeatureDataset(
                dataset, config, cues, method.supported_fields, self._detectors, method.takes_clips
            )
        feature_dataset = self._feature_datasets[key]
        ranker = feature_dataset.fit_ranker(method, config)

        settings, arrays = ranker.serialize_model()
        reading = {setting: config[setting] for setting in READING_SETTINGS}
        trained_on = TrainedOn(dataset.digest, dataset.get_train_val_digests(), reading)
        directory = self._directory / name
        info = ModelInfo(name, dataset.box_kind, settings, trained_on)
        _archive_previous_model(directory, build_stored_model(info, arrays).fingerprint)
        write_model(directory, info, arrays)
        fit_summary = {key: settings[key] for key in ("features", "choices", "notes")}
        files.write_json(directory / "fit.json", fit_summary)
        test_ranker = feature_dataset.bind_split(ranker, "test")
        return test_ranker, feature_dataset.extraction_seconds["test"]

    def _score_timed(self, ranker: Ranker) -> tuple[dict[str, Any], list[Ranking], float]:
        sample_rankings = {}
        start = end = time.perf_counter()

        def record_ranking(index: int, ranking: Ranking) -> None:
            nonlocal end
            end = time.perf_counter()
            if index in self.sample_indices:
                sample_rankings[index] = dataclasses.replace(ranking, relation=None)

        results = score_ranker(ranker, self._dataset, "test", record_ranking)
        return results, [sample_rankings[index] for index in self.sample_indices], end - start


def _name_models(models: Sequence[str], methods: Sequence[str]) -> dict[str, str]:
    """Maps a unique name to each model: its directory's name or, in a conflict, its path."""
    names = [Path(model).absolute().name for model in dict.fromkeys(models)]
    return {
        f"model {model}" if name in methods or names.count(name) > 1 else name: model
        for name, model in zip(names, dict.fromkeys(models), strict=True)
    }


def _check_output_directory(directory: Path, data_digests: dict[str, str]) -> None:
    """Raises `UserError` if `directory` has results or models of other data, or unknown files."""
    reserved = [] if _read_previous_results(directory) else [*_OUTPUT_FILES, "config.json"]
    if files.read_json(directory / _DATA_FILE) != data_digests:
        reserved.append(_DATA_FILE)
    for method in list_baselines():
        if contains_model(directory / method):
            info = load_model_info(directory / method)
            if (info.method, info.trained_on.annotations) != (method, data_digests["annotations"]):
                reserved.append(method)
    for name in reserved:
        if (directory / name).exists():
            raise UserError(
                f"{directory / name} is not from a comparison on this data; choose another "
                "--output."
            )


def _archive_previous_results(
    directory: Path, results: dict[str, Any], data_digests: dict[str, str]
) -> None:
    """Archives a previous comparison, unless the new one repeats all of it on the same data."""
    previous = _read_previous_results(directory)
    is_repeated = all(
        _get_comparable_fields(previous[name]) == _get_comparable_fields(results.get(name, {}))
        for name in previous
    )
    if previous and not (is_repeated and files.read_json(directory / _DATA_FILE) == data_digests):
        outputs = [directory / name for name in _OUTPUT_FILES if (directory / name).exists()]
        archive_directory = files.archive_files(outputs, directory / "earlier")
        _LOGGER.info(f"Moved the earlier comparison to {archive_directory}.")


def _get_comparable_fields(result: dict[str, Any]) -> list[Any]:
    return [result.get(key) for key in ("mAP", "cmc", "notes", "skipped")]


def _archive_previous_model(directory: Path, fingerprint: str) -> None:
    """Archives a fitted model, unless the new one is identical."""
    if contains_model(directory) and load_stored_model(directory).fingerprint != fingerprint:
        archive_directory = files.archive_files([directory], directory.parent / "earlier")
        _LOGGER.info(f"Moved the earlier {directory.name} to {archive_directory}.")


def _read_previous_results(directory: Path) -> dict[str, Any]:
    """Returns the comparison results in `directory`, or an empty dictionary."""
    previous = files.read_json(directory / _RESULTS_FILE)
    try:
        is_comparison = all({"mAP", "skipped"} & result.keys() for result in previous.values())
    except AttributeError:
        return {}
    return previous if is_comparison else {}
