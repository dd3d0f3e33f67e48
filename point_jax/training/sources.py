"""Digests of the inputs that a config refers to: images, weight files and custom code."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.utils.hashing import hash_files, hash_json
from data_pipelines.utils.paths import parse_path
from point_jax.config import get_method_sections
from point_jax.store import custom_modules

IMAGES_KEY = "photos"
_WEIGHT_SETTINGS = ("model.weights", "personrank.weights", "personrank.action_weights")


def hash_sources(config: ConfigDict, dataset: Dataset, method: str) -> dict[str, str]:
    """Returns a digest of the images, and one for each setting that refers to a file or to code.

    A missing file has none, since a run that has started no longer needs it.
    """
    digests = {IMAGES_KEY: hash_images(dataset)}
    for name in _WEIGHT_SETTINGS:
        file = parse_path(config[name])
        if name.startswith(get_method_sections(method)) and file.is_file():
            digests[name] = hash_files([file])
    if method == "point":
        digests |= custom_modules.hash_custom_code(config)
    return digests


def hash_images(dataset: Dataset) -> str:
    """Returns a digest that changes when any image does, or when their order does."""
    return hash_json([list(split.content_digests) for split in dataset.splits.values()])


def describe_source_changes(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Returns a clause for each source that is in both mappings, with different digests."""
    changed = [name for name in stored if current.get(name, stored[name]) != stored[name]]
    return [
        f"{'the images have' if name == IMAGES_KEY else f'config.{name} has'} changed (stored "
        f"digest {stored[name]}, current digest {current[name]})"
        for name in changed
    ]
