"""Reads models and runs of the earlier formats.

In formats 1 and 2, a model was a run's directory: `config.json`, and either Orbax checkpoints or,
for a fitted method, `fit.json` and `arrays.safetensors`. Checkpoints have not changed since, except
that those of format 1 have no checksums. Nothing is rewritten on disk until a run resumes.
The models of format 3 need no migration: the settings of format 4 take their defaults.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_files
from point_jax.rankers.fitted.deep import DeepSettings
from point_jax.rankers.fitted.model_selection import describe_weights
from point_jax.store.model import FIRST_MODEL_FORMAT, read_arrays

_RECORD_FILE, _FIT_FILE, _ARRAYS_FILE = "config.json", "fit.json", "arrays.safetensors"
_FORMAT_2_SPATIAL_MEASURES = [
    "scale",
    "aspect",
    "sharpness",
    "to_centre",
    "to_centroid",
    "down",
    "density",
]


def upgrade_record(content: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that an earlier `config.json` lacks. Missing settings take their defaults."""
    if content.get("train", {}).get("init_from"):  # earlier versions fine-tuned without an anchor
        content = content | {"train": {"anchor": 0.0} | content["train"]}
    return {"method": "point", "sources": {}} | content


def migrate_fitted_model(
    directory: Path, config: ConfigDict
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the settings and arrays of a fitted method of format 2, as format 3 has them."""
    try:
        settings = json.loads((directory / _FIT_FILE).read_bytes())
        stored = unflatten_dict(read_arrays(directory / _ARRAYS_FILE), sep="/")
        backbone = {name: tree["features"] for name, tree in stored.get("trunks", {}).items()}
        arrays = {"fit": stored["fit"], "backbone": backbone}
        for weights in filter(None, (config.personrank.weights, config.personrank.action_weights)):
            settings["notes"] = [
                note.replace(weights, describe_weights(weights)) for note in settings["notes"]
            ]
    except (FileNotFoundError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
        raise UserError(
            f"{directory} is corrupt: its {_FIT_FILE} or {_ARRAYS_FILE} cannot be read. Copy the "
            "directory again."
        ) from None
    settings["spatial"] = _FORMAT_2_SPATIAL_MEASURES
    settings["backbone"] = dataclasses.asdict(DeepSettings.from_config(config))
    return settings, arrays


def compute_legacy_fingerprint(directory: Path, checkpoint: Path | None) -> str | None:
    """Returns the fingerprint by which `predict`'s outputs identify an earlier format's model.

    Args:
        directory: The model's directory. If it is of format 3 or later, the result is None.
        checkpoint: The directory of its best checkpoint, or None for a fitted method.
    """
    if files.read_json(directory / _RECORD_FILE)["format_version"] >= FIRST_MODEL_FORMAT:
        return None
    if checkpoint is None:
        return hash_files(
            [directory / _RECORD_FILE, directory / _FIT_FILE, directory / _ARRAYS_FILE]
        )
    return hash_files([directory / _RECORD_FILE, *paths.walk_files(checkpoint / "variables")])
