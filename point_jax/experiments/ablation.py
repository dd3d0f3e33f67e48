"""Runs the rows of a study over several seeds, and writes its table."""

import json
import logging
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.errors import MissingFieldError, UserError
from data_pipelines.utils import files
from data_pipelines.utils.hashing import hash_json
from point_jax.config import (
    PERSONRANK_CUES,
    READING_SETTINGS,
    SETTINGS,
    get_method_sections,
    overridden,
    validate_config,
)
from point_jax.experiments import markdown
from point_jax.experiments.studies import Row, Study
from point_jax.rankers.fitted.dataset import FeatureDataset
from point_jax.rankers.fitted.deep import DeepSettings
from point_jax.rankers.personrank.ranker import PersonRank
from point_jax.runtime import compilation_cache, devices, distributed
from point_jax.scoring.evaluator import (
    create_detector_factory,
    open_distributed_dataset,
    score_ranker,
)
from point_jax.store import custom_modules
from point_jax.training.resuming import RESULTS_FILE
from point_jax.training.run import train
from point_jax.training.sources import describe_source_changes, hash_sources

_LOGGER = logging.getLogger(__name__)

_METRIC_NAMES = ("mAP", "rank1", "val_mAP")


def run_studies(
    config: ConfigDict,
    studies: Mapping[str, Study],
    seed_count: int,
    directory: Path,
    detector: Sequence[str] = (),
) -> Iterator[str]:
    """Writes `<name>.json` and `<name>.md` for each study, and yields its Markdown."""
    compilation_cache.enable_cache()
    runner = _StudyRunner(config, directory, detector)
    for name, study in studies.items():
        rows = [runner.run_row(study.method, row, seed_count) for row in study.rows]
        content = {
            "study": name,
            "title": study.title,
            "data": ", ".join(
                dict.fromkeys(overridden(config, row.changes).data.path for row in study.rows)
            ),
            "synthetic": all(row.get("synthetic", True) for row in rows),
            "rows": rows,
        }
        page = _format_page(content, study, seed_count)
        with distributed.synchronize_errors():
            if distributed.is_leader():
                _archive_previous_table(directory, name, rows)
                files.write_json(directory / f"{name}.json", content)
                files.write_text(directory / f"{name}.md", page)
        yield page


class _StudyRunner:
    """Trains or fits the rows. A run's directory is named after every setting that affects it.

    Studies therefore share common rows, finished runs are skipped, and settings never mix.
    """

    def __init__(self, config: ConfigDict, directory: Path, detector: Sequence[str]) -> None:
        self._detector = detector
        self._config = config
        self._directory = directory
        self._datasets: dict[tuple[Any, ...], Dataset] = {}
        self._feature_datasets: dict[tuple[Any, ...], FeatureDataset] = {}

    def run_row(self, method: str, row: Row, seed_count: int) -> dict[str, Any]:
        """Returns a row's scores over its seeds, or the reason why it is skipped."""
        paper = dict(zip(("MS", "NCAA"), row.paper_map, strict=True))
        entry: dict[str, Any] = {"label": row.label, "changes": row.changes, "paper_mAP": paper}
        config = overridden(self._config, row.changes)
        entry["synthetic"] = self._get_dataset(config).synthetic
        try:
            validate_config(config)
        except UserError as error:
            return entry | {"skipped": str(error).rstrip(".")}
        seeds = range(config.train.seed, config.train.seed + seed_count)
        try:
            runs = [self._run_seed(method, row, config, seed) for seed in seeds]
        except MissingFieldError as error:
            return entry | {"skipped": str(error)}
        for metric in _METRIC_NAMES:
            values = [run[metric] for run in runs]
            deviation = statistics.stdev(values) if len(values) > 1 else None
            entry[metric] = {"mean": statistics.fmean(values), "std": deviation, "values": values}
        notes = list(dict.fromkeys(note for run in runs for note in run["notes"]))
        return entry | {"seeds": list(seeds), "runs": [run["run"] for run in runs], "notes": notes}

    def _run_seed(self, method: str, row: Row, config: ConfigDict, seed: int) -> dict[str, Any]:
        run_name = f"{method}/{self._format_run_name(method, config)}/seed{seed}"
        _LOGGER.info(f"{row.label}, seed {seed}")
        if method == "point":  # `train` validates an existing run, and skips a finished one
            results = train(overridden(config, {"train.seed": seed}), self._directory / run_name)
        else:
            results = self._run_personrank(config, seed, self._directory / run_name / RESULTS_FILE)
        return results | {"run": run_name}

    def _run_personrank(self, config: ConfigDict, seed: int, file: Path) -> dict[str, Any]:
        dataset = self._get_dataset(config)
        sources = hash_sources(config, dataset, "personrank")
        if all(distributed.all_gather(file.exists())):
            results = json.loads(file.read_bytes())
            changes = describe_source_changes(results.get("sources", {}), sources)
            if changes:
                raise UserError(
                    f"{file.parent} holds a different run: {'; '.join(changes)}. "
                    "Choose another --workdir."
                )
            return results

        feature_dataset = self._get_feature_dataset(config)
        ranker = feature_dataset.fit_ranker(PersonRank, config, seed)
        val = score_ranker(feature_dataset.bind_split(ranker, "val"), dataset, "val")
        results = score_ranker(feature_dataset.bind_split(ranker, "test"), dataset, "test")
        results |= {"val_mAP": val["mAP"], "choices": ranker.fit_result.choices, "sources": sources}
        if distributed.is_leader():
            files.write_json(file, results)
        return results

    def _get_dataset(self, config: ConfigDict) -> Dataset:
        key = tuple(config[name] for name in ("data.path", *READING_SETTINGS))
        if key not in self._datasets:
            self._datasets[key] = open_distributed_dataset(config.data.path, config.data)
        return self._datasets[key]

    def _get_feature_dataset(self, config: ConfigDict) -> FeatureDataset:
        """Returns the features for the data and backbone of `config`. The last set is cached."""
        dataset = self._get_dataset(config)
        weights = (config.personrank.weights, config.personrank.action_weights)
        key = (id(dataset), DeepSettings.from_config(config), weights)
        if key not in self._feature_datasets:
            _LOGGER.info(devices.describe_devices())
            detectors = create_detector_factory(dataset.path, self._detector)
            fields = PersonRank.supported_fields
            features = FeatureDataset(dataset, config, PERSONRANK_CUES, fields, detectors)
            self._feature_datasets = {key: features}
        return self._feature_datasets[key]

    def _format_run_name(self, method: str, config: ConfigDict) -> str:
        """Returns the row's changed settings, for readers, and a digest of all, for uniqueness."""
        data_digest = self._get_dataset(config).digest
        config, base = map(custom_modules.serialize_custom_modules, (config, self._config))
        values = {
            name: config[name]
            for name, setting in SETTINGS.items()
            if name.startswith(get_method_sections(method))
            and setting.affects_result
            and name != "train.seed"
        }
        not_default = {
            name: value for name, value in values.items() if value != SETTINGS[name].default
        }
        digest = hash_json([data_digest, not_default], length=8)
        changes = [
            f"{name.split('.')[1]}={_format_name_value(value)}"
            for name, value in values.items()
            if value != base[name]
        ]
        return ",".join([*(changes or ["unchanged"]), digest])


def _format_name_value(value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return re.sub(r"[^\w.+-]", "_", text)[-40:]


def _archive_previous_table(directory: Path, name: str, rows: Sequence[dict[str, Any]]) -> None:
    """Archives a study's previous table if it has runs that the new one lacks."""
    table = [
        file for file in (directory / f"{name}.json", directory / f"{name}.md") if file.exists()
    ]
    if not table:
        return
    try:
        is_repeated = _get_run_names(files.read_json(table[0])["rows"]) <= _get_run_names(rows)
    except (KeyError, TypeError, AttributeError):
        is_repeated = False
    if not is_repeated:
        archive_directory = files.archive_files(table, directory / "earlier")
        _LOGGER.info(f"Moved the earlier table of {name} to {archive_directory}.")


def _get_run_names(rows: Sequence[dict[str, Any]]) -> set[str]:
    return {run for row in rows for run in row.get("runs", [])}


def _format_page(content: dict[str, Any], study: Study, seed_count: int) -> str:
    def format_cell(metric: dict[str, Any] | None) -> str | None:
        if metric is None:
            return None
        return f"{metric['mean']:.1f}" + (f" ± {metric['std']:.1f}" if seed_count > 1 else "")

    rows = content["rows"]
    data = "the synthetic scenes" if content["synthetic"] else content["data"]
    aggregation = (
        f"mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "one seed"
    )
    header = ["", "Test mAP", "Test rank-1", "Val mAP"]
    cells = [
        [row["label"], *(format_cell(row.get(metric)) for metric in _METRIC_NAMES)] for row in rows
    ]
    notes = [f"Measured on {data}: {aggregation}. Choose among the rows by their val mAP."]
    if any(any(row.paper_map) for row in study.rows):
        header += ["The paper's mAP on MS", "on NCAA"]
        cells = [
            [*row_cells, *row.paper_map] for row_cells, row in zip(cells, study.rows, strict=True)
        ]
        notes.append("The last two columns are quoted from the paper, and were not measured here.")
    notes += dict.fromkeys(note for row in rows for note in row.get("notes", ()))
    notes += [f"Skipped {row['label']}: {row['skipped']}." for row in rows if "skipped" in row]
    if study.note:
        notes.append(study.note)
    return markdown.format_page(
        study.title, markdown.format_table(header, cells), markdown.format_bullets(notes)
    )
