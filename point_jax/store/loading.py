"""Loads any model: a shipped one, a model or run directory, one on the hub, or a rule."""

import dataclasses
import os
from pathlib import Path

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from data_pipelines.records import StoredSplits
from data_pipelines.utils.paths import parse_path
from point_jax.config import SETTINGS, default_config, overridden
from point_jax.detectors.factory import DetectorFactory
from point_jax.rankers.base import RANKERS, Ranker, RankerContext
from point_jax.rankers.rules import Rule
from point_jax.runtime import compilation_cache, hub
from point_jax.runtime.forking import check_not_forked
from point_jax.store import custom_modules, shipped
from point_jax.store import model as model_files
from point_jax.store.custom_modules import ConfigSource
from point_jax.store.model import INFO_FILE, WEIGHTS_FILE, ModelInfo, StoredModel

ModelName = str | os.PathLike[str]


def load_ranker(
    model: ModelName,
    config: ConfigSource | None = None,
    chunk: int | None = None,
    dtype: str = "auto",
    detectors: DetectorFactory | None = None,
) -> Ranker:
    """Loads a model as a ranker.

    Args:
        model: Anything that `point_jax.load` takes.
        config: The config with the model's custom modules, if it has any.
        chunk: Replaces the stored `eval.chunk` of a POINT model.
        dtype: Unless it is "auto", replaces the stored `model.dtype` of a POINT model.
        detectors: Provides the ranker's detectors. The default has the built-in ones.
    """
    detectors = detectors or DetectorFactory()
    rule = _find_rule(model)
    SETTINGS["model.dtype"].parse_value("model.dtype", dtype)
    if dtype != "auto" and (rule or load_model_info(model).method != "point"):
        raise UserError(
            f"dtype is {dtype!r}, but {model} has no precision to choose; leave out dtype."
        )
    if rule:
        return rule(RankerContext(detectors, fingerprint=str(model)))

    check_not_forked()
    stored = load_stored_model(model)
    info = stored.info
    compilation_cache.enable_cache()
    fingerprint = stored.fingerprint + ("" if dtype == "auto" else f" in {dtype}")
    refresh = shipped.REFRESH_SECONDS if is_shipped(model) else 0
    context = RankerContext(detectors, info.trained_on, fingerprint, refresh)
    try:
        settings = {**info.settings, "context": context}
        if info.method == "point":
            settings["architecture"] = custom_modules.resolve_custom_modules(
                settings["architecture"], info.own_code, config, model
            )
            if dtype != "auto":
                settings["architecture"] |= {"dtype": dtype}
            settings["chunk_override"] = chunk
        return _get_ranker_class(info.method, model).restore(settings, stored.arrays, info.box_kind)
    except (ValueError, KeyError, TypeError) as error:
        if info.own_code:
            raise  # it may come from custom code, whose traceback the user needs
        cause = error if isinstance(error, ValueError) else repr(error)
        raise UserError(f"{model} is corrupt ({cause}); copy the model again.") from error


def load_stored_model(model: ModelName) -> StoredModel:
    """Reads a trained model of any format."""
    directory = _resolve_model_directory(model)
    if (directory / INFO_FILE).exists():
        return model_files.read_model(directory)
    return _load_from_run(directory)


def load_model_info(model: ModelName) -> ModelInfo:
    """Reads a trained model's `ModelInfo`, without its weights where the format allows."""
    directory = _resolve_model_directory(model)
    if (directory / INFO_FILE).exists():
        return model_files.read_info(directory)

    from point_jax.store.runs import read_record

    record = read_record(directory)
    return record.to_model_info() if record.method == "point" else _load_from_run(directory).info


def get_reading_config(model: ModelName | None) -> ConfigDict:
    """Returns the default config, set to read and split data as the model's training did."""
    if not model or _find_rule(model):
        return default_config()
    return overridden(default_config(), load_model_info(model).trained_on.reading)


def read_model_splits(model: ModelName | None) -> StoredSplits | None:
    """Returns the stored splits of the model's training, or None for a rule."""
    from point_jax.store.runs import read_splits  # late, as ranking does not need it

    if not model or _find_rule(model):
        return None
    directory = _resolve_model_directory(model)
    return read_splits(directory, load_model_info(model).trained_on.annotations)


def has_custom_modules(model: ModelName) -> bool:
    if _find_rule(model):
        return False
    architecture = load_model_info(model).settings.get("architecture", {})
    return bool(custom_modules.get_stored_descriptions(architecture))


def is_shipped(model: ModelName) -> bool:
    is_remote = str(model).startswith(hub.MODEL_PREFIX)
    return not is_remote and _resolve_model_directory(model).parent == shipped.DIRECTORY


def contains_model(directory: Path) -> bool:
    return (directory / INFO_FILE).exists() or (directory / "config.json").exists()


def _find_rule(model: ModelName) -> type[Rule] | None:
    if (
        not isinstance(model, str)
        or model.startswith(hub.MODEL_PREFIX)
        or contains_model(parse_path(model))
    ):
        return None
    if model in shipped.NAMES.values():  # avoids importing every ranker
        return None
    ranker_class = RANKERS.find_class(model)
    return ranker_class if ranker_class and issubclass(ranker_class, Rule) else None


def _get_ranker_class(method: str, model: ModelName) -> type[Ranker]:
    if method == "point":  # the common case, which need not import the other methods
        from point_jax.rankers.point import PointRanker

        return PointRanker
    ranker_class = RANKERS.find_class(method)
    if ranker_class is None:
        raise UserError(f"{model} is of the unknown method {method!r}; upgrade point_jax.")
    return ranker_class


def _resolve_model_directory(model: ModelName) -> Path:
    if str(model).startswith(hub.MODEL_PREFIX):
        return hub.download_model(str(model), (INFO_FILE, WEIGHTS_FILE))
    directory = parse_path(model)
    if contains_model(directory):
        return directory
    if model in shipped.NAMES.values():
        return shipped.DIRECTORY / model
    rankers = RANKERS.load_all()
    rules = [name for name, ranker_class in rankers.items() if issubclass(ranker_class, Rule)]
    if model in rules:
        raise UserError(f"{model} is a rule, which has no weights; name a trained model.")
    if model in rankers and model != "point":
        raise UserError(
            f"{model} must be fitted first: run `point-jax compare --data=DIR --methods={model} "
            f"--output=OUT`, then name OUT/{model}."
        )
    raise UserError(
        f"{model} is not a model. Name a directory that has a {INFO_FILE}, hf://user/name, or one "
        f"of {', '.join([*shipped.NAMES.values(), *rules])}."
    )


def _load_from_run(directory: Path) -> StoredModel:
    """Loads a directory without model.json: an earlier format, or a run with only checkpoints."""
    from point_jax.store import migrations
    from point_jax.store.runs import read_record

    record = read_record(directory)
    if record.method == "point":
        from point_jax.store.checkpoints import Checkpoints  # late, as it imports Orbax

        with Checkpoints(directory) as checkpoints:
            stored = model_files.build_stored_model(
                record.to_model_info(), checkpoints.restore_best()
            )
            legacy_fingerprint = migrations.compute_legacy_fingerprint(
                directory, checkpoints.best_directory
            )
    else:
        settings, arrays = migrations.migrate_fitted_model(directory, record.config)
        info = ModelInfo(record.method, record.box_kind, settings, record.to_trained_on())
        stored = model_files.build_stored_model(info, arrays)
        legacy_fingerprint = migrations.compute_legacy_fingerprint(directory, None)
    return dataclasses.replace(stored, fingerprint=legacy_fingerprint or stored.fingerprint)
