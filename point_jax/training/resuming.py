"""Validates that a run may use a directory: a new one, or its own from an earlier attempt."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import CONFLICTING_BOXES, CROWD_BOXES
from data_pipelines.records import StoredSplits
from point_jax.config import SETTINGS, get_method_sections
from point_jax.config.unused import find_unused_settings
from point_jax.store import custom_modules
from point_jax.store.model import INFO_FILE, WEIGHTS_FILE
from point_jax.store.runs import (
    CHECKPOINTS_DIRECTORY,
    RECORD_FILE,
    SPLIT_OVERRIDES_FILE,
    RunRecord,
    has_checkpoints,
    read_record,
    read_splits,
)
from point_jax.training.sources import IMAGES_KEY, describe_source_changes

RESULTS_FILE, EXAMPLES_FILE, METRICS_FILE = "results.json", "ranked.png", "metrics.jsonl"

# These may change when a run resumes. The data is identified by its digest, not its path.
_MUTABLE_SETTINGS = {"train.steps", "train.epochs", "train.validate_every"} | {
    name for name, setting in SETTINGS.items() if not setting.affects_result
}


def read_run_splits(directory: Path) -> StoredSplits | None:
    """Returns the splits of the run in `directory`, or None if it has none to resume."""
    if not ((directory / RECORD_FILE).exists() and _has_progress(directory)):
        return None
    return read_splits(directory, read_record(directory).data_digest)


def validate_resume(
    directory: Path, record: RunRecord, excluded_counts: Mapping[str, int]
) -> RunRecord:
    """Returns `record`, with the stored digests of any sources that no longer exist.

    Args:
        directory: The run's directory.
        record: The run that is about to start or resume.
        excluded_counts: `Dataset.excluded_counts`.

    Raises:
        UserError: `directory` holds another run, or files that a run would replace.
    """
    if not (directory / RECORD_FILE).exists():
        output_files = (METRICS_FILE, RESULTS_FILE, EXAMPLES_FILE, INFO_FILE, WEIGHTS_FILE)
        for name in (CHECKPOINTS_DIRECTORY, *output_files):
            if (directory / name).exists():
                raise UserError(f"{directory} holds {name} but no run; choose another --workdir.")
        return record
    stored = read_record(directory)
    if stored.method != record.method:
        raise UserError(f"{directory} holds a fitted {stored.method}; choose another --workdir.")
    if not _has_progress(directory):
        return record  # it failed before its first checkpoint, so nothing is lost
    changes = _describe_setting_changes(stored, record)
    if not changes and stored.data_digest != record.data_digest:
        _check_reader_changes(directory, excluded_counts)
    changes += _describe_data_changes(stored, record)
    if changes:
        raise UserError(
            f"{directory} holds a different run: {'; '.join(changes)}. "
            "Choose another --workdir, or delete that directory."
        )
    return dataclasses.replace(record, sources={**stored.sources, **record.sources})


def check_no_trained_model(directory: Path) -> None:
    """Raises `UserError` if a run without checkpoints would overwrite its trained model."""
    if (directory / INFO_FILE).exists() or (directory / RESULTS_FILE).exists():
        raise UserError(
            f"{directory} was trained before, and its {CHECKPOINTS_DIRECTORY}/ is gone, so it "
            "cannot resume. To train further, choose another --workdir, with "
            f"--config.train.init_from={directory}."
        )


def _has_progress(directory: Path) -> bool:
    return has_checkpoints(directory) or any(
        (directory / name).exists() for name in (RESULTS_FILE, INFO_FILE)
    )


def _check_reader_changes(directory: Path, excluded_counts: Mapping[str, int]) -> None:
    """Raises `UserError` if the run predates the readers' exclusion of some of its boxes."""
    causes = [
        f"{excluded_counts[key]} {key}"
        for key in (CROWD_BOXES, CONFLICTING_BOXES)
        if excluded_counts.get(key)
    ]
    if causes and not (directory / SPLIT_OVERRIDES_FILE).exists():
        raise UserError(
            f"{directory} cannot resume, as its data has changed: since version 0.4.0, "
            f"{' and '.join(causes)} are left out. To train its model further, choose another "
            f"--workdir, and pass --config.train.init_from={directory}."
        )


def _describe_setting_changes(stored: RunRecord, record: RunRecord) -> list[str]:
    stored_config = stored.config
    current_config = custom_modules.serialize_custom_modules(record.config)
    mutable = _MUTABLE_SETTINGS | find_unused_settings(current_config).keys()
    return [
        f"config.{name} was {stored_config[name]!r} and is now {current_config[name]!r}"
        for name in SETTINGS
        if name.startswith(get_method_sections("point"))
        and name not in mutable
        and stored_config[name] != current_config[name]
    ]


def _describe_data_changes(stored: RunRecord, record: RunRecord) -> list[str]:
    if stored.data_digest != record.data_digest:
        return [f"the annotations are not those it had from {stored.config.data.path}"]
    has_new_images = bool(stored.image_digests) and not record.image_digests <= stored.image_digests
    if has_new_images and IMAGES_KEY not in stored.sources:  # format 2 has no such digest
        return ["the images have changed"]
    return describe_source_changes(stored.sources, record.sources)
