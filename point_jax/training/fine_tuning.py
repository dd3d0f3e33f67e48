"""Fine-tuning with `train.init_from`, in which the parent model determines the architecture."""

import contextlib
import logging
from pathlib import Path

from ml_collections import ConfigDict

from data_pipelines.boxes import BoxKind
from data_pipelines.datasets.dataset import Split
from data_pipelines.errors import UserError
from data_pipelines.utils.paths import parse_path
from point_jax.config import SETTINGS, TRAINING_ONLY_SETTINGS, overridden
from point_jax.config.unused import find_unused_settings
from point_jax.store import custom_modules
from point_jax.store.loading import is_shipped, load_model_info, load_stored_model
from point_jax.store.model import ModelInfo, StoredModel
from point_jax.store.runs import RECORD_FILE, has_checkpoints, read_record
from point_jax.training.anchor import choose_anchor

_LOGGER = logging.getLogger(__name__)

PARENT_KEY = "train.init_from"  # of the parent's fingerprint, among a run's sources


def load_parent_model(config: ConfigDict, run_directory: Path) -> StoredModel | None:
    """Returns the parent model. A resumed run does not need it, so it may then be missing."""
    if not config.train.init_from:
        return None
    if not _is_resuming(run_directory):
        return load_stored_model(config.train.init_from)
    with contextlib.suppress(UserError):
        parent = load_stored_model(config.train.init_from)
        stored_fingerprint = read_record(run_directory).sources.get(PARENT_KEY)
        # An upgrade replaces the shipped models, which must not make the run a different one.
        if parent.fingerprint == stored_fingerprint or not is_shipped(config.train.init_from):
            return parent
    return None


def inherit_from_parent(
    config: ConfigDict, box_kind: BoxKind, run_directory: Path
) -> tuple[ConfigDict, frozenset[str]]:
    """Returns `config` with the parent's architecture, and the digests of the parent's images."""
    if not config.train.init_from:
        if config.model.face_locator_width:
            raise UserError(
                "config.model.face_locator_width is set, but training does not fit a face locator. "
                "Leave it out, or inherit one with --config.train.init_from=bodies."
            )
        return config, frozenset()
    info = _load_parent_info(config, run_directory)
    tuned = _apply_parent_architecture(config, info)
    if not _is_resuming(run_directory):
        message = f"Fine-tuning {config.train.init_from}"
        changed = [
            f"{name}={tuned.model[name]}" for name in _list_overridden_settings(config, tuned)
        ]
        message += f", with its {', '.join(changed)}." if changed else "."
        if info.box_kind != box_kind:
            message += f" It was trained on {info.box_kind} boxes, and now learns {box_kind} boxes."
        _LOGGER.info(message)
    return tuned, info.trained_on.photos


def find_unused_for_fine_tuning(config: ConfigDict, run_directory: Path) -> dict[str, str]:
    """Returns the settings that have no effect given the parent model, each with the reason."""
    if not config.train.init_from:
        return {}
    tuned = _apply_parent_architecture(config, _load_parent_info(config, run_directory))
    unused = find_unused_settings(tuned)
    for name in _list_overridden_settings(config, tuned):
        unused[f"model.{name}"] = f"train.init_from sets it to {tuned.model[name]!r}"
    return unused


def resolve_anchor(config: ConfigDict, train_split: Split, run_directory: Path) -> ConfigDict:
    """Returns `config` with a number for the `train.anchor` of a fine-tuning run."""
    if not config.train.init_from or config.train.anchor is not None:
        return config
    anchor, model = 0.0, config.model
    is_frozen_tokens = (
        model.features == "tokens"
        and model.frozen_stages == model.stages
        and not model.own_features
    )
    if _is_resuming(run_directory):
        anchor = read_record(run_directory).config.train.anchor
    elif is_frozen_tokens and config.train.optimizer == "adamw":  # SGD would diverge with it
        anchor = choose_anchor(config, train_split)
    return overridden(config, {"train.anchor": anchor})


def _is_resuming(run_directory: Path) -> bool:
    return (run_directory / RECORD_FILE).exists() and has_checkpoints(run_directory)


def _load_parent_info(config: ConfigDict, run_directory: Path) -> ModelInfo:
    source = parse_path(config.train.init_from)
    if source.exists() and source.resolve() == run_directory.resolve():
        raise UserError(f"{run_directory} is the model to start from; choose another --workdir.")
    if _is_resuming(run_directory):  # the run has stored all that it inherited
        return read_record(run_directory).to_model_info()
    info = load_model_info(config.train.init_from)
    if info.method != "point":
        raise UserError(
            f"{source} is a {info.method}, which cannot be fine-tuned; refit it with `point-jax "
            "compare`."
        )
    return info


def _apply_parent_architecture(config: ConfigDict, info: ModelInfo) -> ConfigDict:
    stored = custom_modules.resolve_custom_modules(
        info.settings["architecture"], info.own_code, config, config.train.init_from
    )
    # An earlier version's model has the defaults of the settings that were added since.
    inherited = {
        name: SETTINGS[f"model.{name}"].default for name in ("centering", "face_locator_width")
    }
    inherited |= {
        name: value for name, value in stored.items() if name not in TRAINING_ONLY_SETTINGS
    }
    inherited["frozen_stages"] = min(config.model.frozen_stages, stored["stages"])
    if stored["features"] == "tokens":  # unless it references a trunk on the hub, it stores its own
        inherited.setdefault("weights", "inherited")
    return overridden(config, {"model": inherited})


def _list_overridden_settings(config: ConfigDict, tuned: ConfigDict) -> list[str]:
    return [
        name
        for name, value in tuned.model.items()
        if config.model[name] != value and name != "weights"
    ]
