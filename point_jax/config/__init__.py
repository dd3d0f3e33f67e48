"""Every setting, with its default and its valid range. The defaults are those of the papers.

A config is a locked `ConfigDict` with a section for each of the dataclasses below.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.boxes import MAX_PEOPLE
from data_pipelines.errors import UserError
from point_jax.config.fields import (
    Setting,
    define_boolean,
    define_choice,
    define_choices,
    define_custom_code,
    define_float,
    define_integer,
    define_integers,
    define_string,
    define_strings,
)

__all__ = ["default_config", "overridden"]


POINT_CUES = ("interior", "exterior", "location")
PERSONRANK_CUES = ("spatial", "action", "appearance", "attention")


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """The dataset, how it is read, and how it is batched."""

    path: str = define_string(
        "", 'The dataset\'s directory or annotation file, or "scenes".', affects_result=False
    )
    person_classes: tuple[str, ...] = define_strings(
        "The classes of the annotations that are people."
    )
    important_classes: tuple[str, ...] = define_strings("The classes that are important people.")
    box_kind: str = define_choice(
        ("auto", "face", "body"), "The kind of the boxes; auto infers it from their aspect ratios."
    )
    group_pattern: str = define_string(
        "", "A regular expression that finds an image's group in its path."
    )
    split_seed: int = define_integer(
        0, "The seed of the splits, where the data declares none.", minimum=0
    )
    people: int = define_integer(
        8, "How many people are sampled from a training image; 0 takes everyone.", 0, MAX_PEOPLE
    )
    workers: int | None = define_integer(
        None,
        "The number of processes that load batches; 0 uses threads. By default, an accelerator "
        "gets as many as the cores allow, and a CPU none.",
        minimum=0,
        affects_result=False,
    )


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The architecture of a POINT model, and the weights that its trunks start from."""

    features: str = define_choice(
        ("patches", "one_pass", "tokens"),
        "The feature extractor: the paper's two trunk passes per person, or one pass per image "
        "(a different model) on any trunk's feature map or on a transformer's tokens.",
    )
    own_features: Any = define_custom_code(
        "A custom feature extractor, instead of the built-in ones."
    )
    cues: tuple[str, ...] = define_choices(POINT_CUES, "The cues that make up a person's feature.")
    trunk: str = define_string(
        "resnet50", "The backbone, such as resnet50, resnet18 or dinov2_small."
    )
    own_trunk: Any = define_custom_code("A custom trunk, instead of model.trunk.")
    weights: str = define_string(
        "imagenet",
        'The trunks\' weights: "imagenet", "dinov2", "random", a hub name or a .safetensors file.',
    )
    trunk_width: int = define_integer(
        64, "The channels of a ResNet's stem or a transformer's head; pretrained ones have 64."
    )
    stages: int = define_integer(4, "How many of the trunk's stages are used.")
    frozen_stages: int = define_integer(
        0, "How many leading stages are frozen, together with the stem.", minimum=0
    )
    batch_norm: str = define_choice(
        ("live", "frozen"), "Whether the trunks train with batch statistics or stored ones."
    )
    frame_size: int = define_integer(
        640,
        "For one_pass, the longer side of the resized image; for tokens, the square root of its "
        "area.",
        32,
        2048,
    )
    patch_size: int = define_integer(
        224, "The side of the patches and of the location heat map.", 8, 1024
    )
    preprocessing: str = define_choice(
        ("paper", "released"),
        "Whether patches are cropped as in the paper or as in the authors' code.",
    )
    location_widths: tuple[int, ...] = define_integers(
        (10, 32, 64, 128, 256),
        "The channels of the heat map's convolutions; one is used for each halving in the trunk.",
    )
    person_widths: tuple[int, ...] = define_integers(
        (1024, 256), "The channels of the two convolutions that fuse a person's maps."
    )
    event_width: int = define_integer(256, "The channels of the convolution on the scene's map.")
    width: int = define_integer(1024, "The size of the person and event features.")
    submodules: int = define_integer(
        4, "The paper's r: how many relation submodules run side by side."
    )
    modules: int = define_integer(
        1, "The paper's N_r: how many relation modules are stacked; 0 is its Base.", minimum=0
    )
    event: str = define_choice(
        ("prior", "link", "none"),
        "How the event enters: as a sender's prior (Eq. 7), as a link (Eq. 8), or not at all.",
    )
    pair: str = define_choice(
        ("additive", "dot_product"), "The person-to-person function of Eq. 5."
    )
    softmax_over: str = define_choice(
        ("receivers", "senders"),
        "Over receivers it is POINT's importance relation (Eq. 4), and over senders attention.",
    )
    own_relation: Any = define_custom_code("A custom relation module, instead of POINT's.")
    classifier_width: int = define_integer(128, "The size of the classifier's hidden layer.")
    dropout: float = define_float(0.0, "The dropout rate of the trunks' features.", maximum=0.99)
    dtype: str = define_choice(
        ("auto", "float32", "bfloat16"),
        "The precision of the features; auto trains in bfloat16 on an accelerator that has it, and "
        "otherwise in float32.",
    )
    centering: bool = define_boolean(
        True, "For tokens, whether each person's features are relative to the group's mean."
    )
    face_locator_width: int = define_integer(
        0,
        "For tokens, the hidden size of the frozen face locator, or 0 for none. Its weights come "
        "from train.init_from.",
        minimum=0,
    )
    detector: str = define_string(
        "", "The detector that the model ranks with by default, instead of detr or yunet."
    )
    confidence_weight: float = define_float(
        0.0, "In ranking, the weight of the logarithm of a box's confidence in its logit."
    )


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """The training recipe."""

    init_from: str = define_string(
        "", "A model to fine-tune, which also determines the architecture."
    )
    seed: int = define_integer(
        0, "The seed of the initial weights, the order and the augmentation.", minimum=0
    )
    batch_size: int = define_integer(3, "The images in a step, over all devices.")
    epochs: int = define_integer(
        200, "The length of the run, unless train.steps is set. As a flag, it unsets train.steps."
    )
    steps: int | None = define_integer(None, "The length of the run in steps.")
    loss: str = define_choice(
        ("per_person", "per_image"),
        "Cross-entropy over each person's two classes, or over an image's people.",
    )
    own_loss: Any = define_custom_code(
        "A custom loss function; train.loss then only determines how logits become scores.",
        is_module=False,
    )
    optimizer: str = define_choice(("sgd", "adamw"), "The optimizer.")
    learning_rate: float = define_float(2e-3, "The peak learning rate.", minimum=1e-12)
    trunk_rate: float = define_float(
        1.0, "The trunks' learning rate, as a multiple of the other layers'."
    )
    momentum: float = define_float(0.5, "SGD's momentum.", maximum=0.9999)
    weight_decay: float = define_float(
        5e-4, "The weight decay: L2 with sgd, and decoupled with adamw."
    )
    anchor: float | None = define_float(
        None,
        "In fine-tuning, the strength of an L2 penalty toward the parent's weights. By default, "
        "it is chosen from the data for frozen token features under adamw, and is otherwise 0.",
    )
    schedule: str = define_choice(("halving", "cosine"), "How the learning rate decays.")
    halving_epochs: int = define_integer(50, "The epochs between halvings of the learning rate.")
    warmup_steps: int = define_integer(0, "The steps of linear warm-up.", minimum=0)
    log_every: int = define_integer(
        50, "The steps between lines of metrics.jsonl.", affects_result=False
    )
    checkpoint_every: int = define_integer(
        1000, "The steps between checkpoints.", affects_result=False
    )
    validate_every: int = define_integer(
        1000, "The steps between validations, each of which is also saved."
    )
    max_skipped_steps: int = define_integer(
        10, "The number of consecutive non-finite steps that stops the run.", affects_result=False
    )


@dataclasses.dataclass(frozen=True)
class PersonRankSettings:
    """PersonRank, and the deep features that it shares with SVR-Person and `ramanathan`."""

    cues: tuple[str, ...] = define_choices(PERSONRANK_CUES, "The cues whose graphs are fused.")
    hyper_edges: bool = define_boolean(
        True, "Whether the four quadrants around a person also send messages."
    )
    alpha: float = define_float(0.85, "The damping factor α.", 0.01, 0.99)
    trunk: str = define_string("resnet50", "The backbone of the deep features.")
    weights: str = define_string(
        "imagenet", "The backbone's weights, in any form that model.weights takes."
    )
    action_weights: str = define_string("", "Separate weights for the action cue, if any.")
    trunk_width: int = define_integer(64, "The channels of the backbone's stem.")
    stages: int = define_integer(4, "How many of the backbone's stages are used.")
    patch_size: int = define_integer(224, "The side of the backbone's patches.", 8, 1024)


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    """Ranking during validation and testing."""

    chunk: int = define_integer(
        32,
        "How many people (for one pass, images) a device ranks at once. DINOv2 on a CPU takes one.",
        affects_result=False,
    )


_SECTIONS: dict[str, Any] = {
    "data": DataSettings,
    "model": ModelSettings,
    "train": TrainSettings,
    "personrank": PersonRankSettings,
    "eval": EvalSettings,
}
SETTINGS: dict[str, Setting] = {
    f"{section}.{field.name}": field.metadata["setting"]
    for section, settings in _SECTIONS.items()
    for field in dataclasses.fields(settings)
}
# The model's settings that change how it trains, and not what its weights mean.
TRAINING_ONLY_SETTINGS = ("frozen_stages", "batch_norm", "dropout", "dtype")
# The settings that say how annotations are read and split.
READING_SETTINGS = (
    "data.person_classes",
    "data.important_classes",
    "data.box_kind",
    "data.group_pattern",
    "data.split_seed",
)


def default_config() -> ConfigDict:
    """Returns the paper's model and training settings.

    The config is locked against unknown keys.
    """
    sections = {name: dataclasses.asdict(settings()) for name, settings in _SECTIONS.items()}
    return ConfigDict(sections).lock()


def overridden(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy of `config` with some settings changed.

    Args:
        config: The config to copy.
        values: The new values, as `{"train.steps": 5}` or as `{"train": {"steps": 5}}`.

    Returns:
        A new, locked config.

    Raises:
        UserError: A key of `values` is not a setting.
    """
    changed = ConfigDict(config.to_dict()).lock()
    for name, value in values.items():
        if isinstance(value, Mapping):
            changed = overridden(changed, {f"{name}.{key}": item for key, item in value.items()})
        elif name in SETTINGS:
            section, key = name.split(".")
            with changed.ignore_type():  # `validate_config` reports a wrong type more clearly
                changed[section][key] = tuple(value) if isinstance(value, list) else value
        else:
            raise UserError(f"config.{name} is not a setting.")
    return changed


def validate_config(config: ConfigDict) -> None:
    """Raises a `UserError` that names the first invalid setting."""
    for name, setting in SETTINGS.items():
        if setting.parse_value(name, config[name]) != config[name]:  # such as "4" for 4
            raise UserError(f"config.{name} is {config[name]!r}; it must be {setting.expected}.")
    if config.data.people == 1:
        raise UserError("config.data.people is 1; it must be 2 or more, or 0 for everyone.")
    model = config.model
    constraints = {
        "submodules": (model.width % model.submodules == 0, f"divide model.width, {model.width}"),
        "frozen_stages": (
            model.frozen_stages <= model.stages,
            f"not exceed model.stages, {model.stages}",
        ),
        "person_widths": (len(model.person_widths) == 2, "hold two widths"),
    }
    for name, (is_satisfied, constraint) in constraints.items():
        if not is_satisfied:
            raise UserError(f"config.model.{name} is {model[name]!r}; it must {constraint}.")


def get_method_sections(method: str) -> tuple[str, ...]:
    """Returns the sections of a config that a method reads."""
    if method == "point":
        return ("data", "model", "train", "eval")
    return ("data", "personrank", "eval")
