"""The model format: `model.json` and `model.safetensors`, for every method."""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import UserError
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_json
from point_jax.rankers.base import TrainedOn

FORMAT_VERSION = 4
# Later formats only add settings, and a model has the same fingerprint in all of them.
FIRST_MODEL_FORMAT = 3
INFO_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
_CHECKSUM_KEY = "checksum"


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """The content of `model.json`: everything that ranking needs besides the weights.

    Attributes:
        method: The name of its ranker.
        box_kind: The kind of box that it was trained on.
        settings: What `Ranker.restore` takes, such as the architecture and what the scores mean.
        trained_on: The digests of its training data.
        own_code: A digest of the code of each custom module, by its setting.
    """

    method: str
    box_kind: BoxKind
    settings: Mapping[str, Any]
    trained_on: TrainedOn = dataclasses.field(default_factory=TrainedOn)
    own_code: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        content["trained_on"]["photos"] = sorted(self.trained_on.photos)
        return content


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model as it was read. `fingerprint` is equal for copies of it."""

    info: ModelInfo
    arrays: dict[str, Any]
    fingerprint: str


def write_model(directory: Path, info: ModelInfo, arrays: Mapping[str, Any]) -> None:
    """Writes both files. An interruption leaves the previous model or none, never a mixture."""
    content = json.loads(json.dumps(info.to_json()))
    # The info is unchanged whenever a run saves a new best model.
    is_same_info = files.read_json(directory / INFO_FILE) == content
    if not is_same_info:
        (directory / INFO_FILE).unlink(missing_ok=True)
    flat = _flatten_arrays(arrays)
    flat[_CHECKSUM_KEY] = np.array(compute_checksum(flat.values()), np.uint32)
    files.write_atomically(directory / WEIGHTS_FILE, [safetensors.numpy.save(flat)])
    if not is_same_info:
        files.write_json(directory / INFO_FILE, content)


def read_info(directory: Path) -> ModelInfo:
    """Reads `model.json`."""
    file = directory / INFO_FILE
    try:
        content = json.loads(file.read_bytes())
        check_version(content.pop("format_version"), file)
        trained_on = content.pop("trained_on")
        trained_on["photos"] = frozenset(trained_on["photos"])
        info = ModelInfo(**content, trained_on=TrainedOn(**trained_on))
        if info.box_kind not in ("face", "body") or not isinstance(info.settings, dict):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise make_invalid_file_error(file) from None
    return info


def read_model(directory: Path) -> StoredModel:
    """Reads both files, and verifies the checksum of the weights."""
    info = read_info(directory)
    file = directory / WEIGHTS_FILE
    try:
        flat = read_arrays(file)
        expected = flat.pop(_CHECKSUM_KEY)
        if expected != compute_checksum(flat.values()):
            raise ValueError
    except (FileNotFoundError, ValueError, KeyError, safetensors.SafetensorError):
        raise UserError(f"{file} is missing or corrupt; copy the model again.") from None
    fingerprint = compute_fingerprint(info, int(expected))
    return StoredModel(info, unflatten_dict(flat, sep="/"), fingerprint)


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of a .safetensors file on a disk or in a bucket, sorted by name."""
    if paths.is_local(file):
        return dict(sorted(safetensors.numpy.load_file(file).items()))
    return dict(sorted(safetensors.numpy.load(file.read_bytes()).items()))


def build_stored_model(info: ModelInfo, arrays: dict[str, Any]) -> StoredModel:
    """Returns what `read_model` would after `write_model`, without writing anything."""
    checksum = compute_checksum(_flatten_arrays(arrays).values())
    return StoredModel(info, arrays, compute_fingerprint(info, checksum))


def compute_fingerprint(info: ModelInfo, weights_checksum: int) -> str:
    content = info.to_json() | {"format_version": FIRST_MODEL_FORMAT}
    return hash_json([json.dumps(content, sort_keys=True), weights_checksum])


def compute_checksum(arrays: Iterable[np.ndarray]) -> int:
    """Returns the CRC-32 of the arrays' bytes."""
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ravel(array).view(np.uint8).data, total)
    return total


def check_version(version: int, file: Path) -> None:
    """Raises `UserError` if `file` has the format `version` of a later release."""
    if version > FORMAT_VERSION:
        raise UserError(f"{file}: its format is version {version}; upgrade point_jax to open it.")


def make_invalid_file_error(file: Path) -> UserError:
    return UserError(
        f"{file} is corrupt, or was not written by point_jax. Restore it, or name another "
        "directory."
    )


def check_is_new(directory: Path) -> None:
    """Raises `UserError` unless `directory` is missing or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists already; choose another --output.")


def _flatten_arrays(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    items = sorted(flatten_dict(dict(arrays), sep="/").items())
    return {name: np.asarray(array, order="C") for name, array in items}
