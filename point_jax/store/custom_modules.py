"""Custom modules. A stored model has only their descriptions, since loading runs no code."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from point_jax.config import SETTINGS, overridden
from point_jax.configs import read_config
from point_jax.store.code_hash import hash_code

ConfigSource: TypeAlias = str | os.PathLike[str] | ConfigDict

_CUSTOM_SETTINGS = tuple(name for name, setting in SETTINGS.items() if setting.is_custom_code)
MODEL_SETTINGS = tuple(name for name in _CUSTOM_SETTINGS if name.startswith("model."))


def serialize_custom_modules(config: ConfigDict) -> ConfigDict:
    """Returns a copy of `config` that can be stored, with descriptions instead of custom code."""
    descriptions = {name: _describe_value(config[name]) for name in _list_custom_settings(config)}
    return overridden(config, descriptions)


def hash_custom_code(config: ConfigDict) -> dict[str, str]:
    """Returns a digest of each custom module and function, by its setting."""
    return {name: hash_code(config[name]) for name in _list_custom_settings(config)}


def get_stored_descriptions(architecture: Mapping[str, Any]) -> dict[str, str]:
    """Returns the descriptions of custom modules in a stored architecture, by their setting."""
    stored = {f"model.{name}": value for name, value in architecture.items()}
    return {name: stored[name] for name in MODEL_SETTINGS if stored.get(name)}


def resolve_custom_modules(
    architecture: Mapping[str, Any],
    code_digests: Mapping[str, str],
    source: ConfigSource | None,
    model: object,
) -> dict[str, Any]:
    """Returns a stored architecture with the custom modules instead of their descriptions.

    Args:
        architecture: The stored `model` settings.
        code_digests: The stored digests of the modules' code.
        source: The config that has the modules. They must be the ones that were trained.
        model: The model's name, for error messages.
    """
    stored = get_stored_descriptions(architecture)
    if not stored:
        return dict(architecture)
    config = read_config(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    if config is None or not any(hasattr(config[name], "clone") for name in stored):
        raise UserError(
            f"{model} was trained with the custom {' and '.join(stored.values())}, and loading "
            "runs no code by itself. Pass the config file again: load(directory, config=FILE), "
            "or --config=FILE."
        )
    for name, description in stored.items():
        if not hasattr(config[name], "clone") or _describe_value(config[name]) != description:
            raise UserError(
                f"{model} was trained with config.{name} = {description}, and the config given has "
                f"{_describe_value(config[name])}; pass the config that it was trained with."
            )
        if name in code_digests and code_digests[name] != hash_code(config[name]):
            raise UserError(
                f"The code of config.{name} has been edited since {model} was trained. "
                f"Restore it or, if it still computes the same, remove {name} from `own_code` "
                "in model.json."
            )
    return dict(architecture) | {name.removeprefix("model."): config[name] for name in stored}


def _list_custom_settings(config: ConfigDict) -> list[str]:
    return [name for name in _CUSTOM_SETTINGS if config[name] is not None]


def _describe_value(value: object) -> str:
    return " ".join(re.sub(r"# attributes| at 0x\w+", "", str(value)).split())
