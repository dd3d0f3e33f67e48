"""Finds the settings that have no effect given the others, so that no flag is silently ignored."""

from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

_PATCH_SETTINGS = ("patch_size", "preprocessing", "location_widths", "person_widths", "event_width")
_TRUNK_SETTINGS = ("trunk_width", "stages", "frozen_stages", "batch_norm")
_EXTRACTOR_SETTINGS = ("features", "cues", "frame_size", "width", "dropout", "dtype")
_TOKEN_SETTINGS = ("centering", "face_locator_width")
_RELATION_SETTINGS = ("submodules", "pair", "softmax_over")
DEEP_CUE_SETTINGS = ("trunk", "weights", "action_weights", "trunk_width", "stages", "patch_size")

_Rule = tuple[bool, Sequence[str], str]  # whether it applies, the unused settings, and the reason


def find_unused_settings(config: ConfigDict) -> dict[str, str]:
    """Returns the settings that have no effect under `config`, each with the reason."""
    rules = {
        "model": _iter_model_rules,
        "train": _iter_training_rules,
        "personrank": _iter_personrank_rules,
    }
    return {
        f"{section}.{name}": reason
        for section, iter_rules in rules.items()
        for applies, names, reason in iter_rules(config)
        if applies
        for name in names
    }


def _iter_model_rules(config: ConfigDict) -> Iterator[_Rule]:
    model = config.model
    yield model.features == "patches", ["frame_size"], "only the one-pass features have a frame"
    yield model.features != "patches", _PATCH_SETTINGS, f"{model.features} features have no patches"
    yield model.features != "tokens", _TOKEN_SETTINGS, "model.features is not tokens"
    yield model.trunk.startswith("dinov2"), ["batch_norm"], "DINOv2 has no batch norm"
    yield "location" not in model.cues, ["location_widths"], "location is not among model.cues"
    yield model.event == "none", ["event_width"], "model.event is none"
    yield model.frozen_stages == model.stages, ["batch_norm"], "the entire trunk is frozen"
    yield model.modules == 0, _RELATION_SETTINGS, "model.modules is 0"
    yield model.own_relation is not None, _RELATION_SETTINGS, "model.own_relation is set"
    yield model.own_trunk is not None, ("trunk", *_TRUNK_SETTINGS), "model.own_trunk is set"
    yield bool(config.train.init_from), ["weights"], "train.init_from provides the weights"
    replaced = ("trunk", *_PATCH_SETTINGS, *_TOKEN_SETTINGS, *_TRUNK_SETTINGS, *_EXTRACTOR_SETTINGS)
    yield model.own_features is not None, replaced, "model.own_features is set"
    yield _has_no_trunk(model), ["weights"], "model.own_features has no trunk"


def _iter_training_rules(config: ConfigDict) -> Iterator[_Rule]:
    train, model = config.train, config.model
    yield train.steps is not None, ["epochs"], "train.steps sets the length of the run"
    yield not train.init_from, ["anchor"], "there is no train.init_from"
    yield train.optimizer != "sgd", ["momentum"], f"train.optimizer is {train.optimizer}"
    yield train.schedule != "halving", ["halving_epochs"], f"train.schedule is {train.schedule}"
    has_custom_trunk = model.own_features is not None or model.own_trunk is not None
    is_frozen = model.frozen_stages == model.stages and not has_custom_trunk
    yield is_frozen, ["trunk_rate"], "model.frozen_stages freezes the entire trunk"
    yield _has_no_trunk(model), ["trunk_rate"], "model.own_features has no trunk"


def _has_no_trunk(model: ConfigDict) -> bool:
    return hasattr(model.own_features, "get_trunks") and not model.own_features.get_trunks()


def _iter_personrank_rules(config: ConfigDict) -> Iterator[_Rule]:
    cues = set(config.personrank.cues)
    yield "action" not in cues, ["action_weights"], "action is not among personrank.cues"
    yield not cues & {"action", "appearance"}, DEEP_CUE_SETTINGS, "personrank.cues has no deep cue"
