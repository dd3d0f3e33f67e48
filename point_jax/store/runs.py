"""A run's `config.json`: the record of its settings and inputs, which resuming validates."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import UserError
from data_pipelines.records import SPLITS, StoredSplits
from data_pipelines.utils import files
from point_jax.config import (
    READING_SETTINGS,
    default_config,
    get_method_sections,
    overridden,
    validate_config,
)
from point_jax.rankers.base import TrainedOn
from point_jax.rankers.point_settings import build_stored_settings
from point_jax.store import custom_modules, migrations
from point_jax.store.model import FORMAT_VERSION, ModelInfo, check_version, make_invalid_file_error

RECORD_FILE, CHECKPOINTS_DIRECTORY = "config.json", "checkpoints"
_IMAGE_DIGESTS_FILE = "trained_on.json"
SPLIT_OVERRIDES_FILE = "splits.json"  # runs from before version 0.4.0 have none


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The settings and inputs of a run.

    Attributes:
        config: Every setting. Once stored, custom modules are replaced by their descriptions.
        box_kind: The kind of box in its data.
        data_digest: The digest of the annotations.
        image_digests: A digest of each image that it or its ancestors are trained or validated on.
        sources: Digests of the images, weights and code that the config refers to.
        method: "point", unless an earlier format recorded a fitted method this way.
    """

    config: ConfigDict
    box_kind: BoxKind
    data_digest: str
    image_digests: frozenset[str] = frozenset()
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    method: str = "point"

    def to_trained_on(self) -> TrainedOn:
        reading = {name: self.config[name] for name in READING_SETTINGS}
        return TrainedOn(self.data_digest, self.image_digests, reading)

    def to_model_info(self) -> ModelInfo:
        """Returns the `model.json` of the run's POINT model."""
        settings = build_stored_settings(custom_modules.serialize_custom_modules(self.config))
        code_digests = {
            name: digest
            for name, digest in self.sources.items()
            if name in custom_modules.MODEL_SETTINGS
        }
        return ModelInfo("point", self.box_kind, settings, self.to_trained_on(), code_digests)


def write_record(directory: Path, record: RunRecord) -> None:
    config = custom_modules.serialize_custom_modules(record.config).to_dict()
    content = {
        "format_version": FORMAT_VERSION,
        "method": record.method,
        "box_kind": record.box_kind,
        "data_digest": record.data_digest,
        "sources": record.sources,
    }
    content |= {section: config[section] for section in get_method_sections(record.method)}
    files.write_json(directory / _IMAGE_DIGESTS_FILE, sorted(record.image_digests))
    files.write_json(directory / RECORD_FILE, content)


def read_record(directory: Path) -> RunRecord:
    """Reads the record of a run of any format."""
    file = directory / RECORD_FILE
    try:
        content = json.loads(file.read_bytes())
        check_version(content["format_version"], file)
        content = migrations.upgrade_record(content)
        fields = {
            name: content.pop(name) for name in ("box_kind", "data_digest", "sources", "method")
        }
        del content["format_version"]
        digests_file = directory / _IMAGE_DIGESTS_FILE
        image_digests = json.loads(digests_file.read_bytes()) if digests_file.exists() else ()
    except (ValueError, KeyError, TypeError, AttributeError):
        raise make_invalid_file_error(file) from None
    try:
        config = overridden(default_config(), content)
        validate_config(config)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    return RunRecord(config, image_digests=frozenset(image_digests), **fields)


def read_splits(directory: Path, data_digest: str) -> StoredSplits:
    """Returns the splits of the run in `directory`, whose annotations had `data_digest`."""
    overrides = files.read_json(directory / SPLIT_OVERRIDES_FILE)
    is_valid = isinstance(overrides, dict) and all(name in SPLITS for name in overrides.values())
    return StoredSplits(data_digest, overrides if is_valid else {})


def has_checkpoints(directory: Path) -> bool:
    return any((directory / CHECKPOINTS_DIRECTORY).glob("*[0-9]"))
