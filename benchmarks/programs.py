"""The jitted programs of training and ranking, with abstract arguments, for any devices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from data_pipelines.inputs import ENCODED, Batch, ChunkShape, Slots
from point_jax.config import ModelSettings
from point_jax.detectors import detr
from point_jax.models.build import (
    build_model,
    get_abstract_variables,
    get_external_trunk_id,
    resolve_dtype,
    strip_trunks,
)
from point_jax.models.point import Point
from point_jax.models.trunks.base import TokenTrunk
from point_jax.rankers.point import SET_SHAPES
from point_jax.rankers.point_programs import build_ranking_functions
from point_jax.runtime import parallel
from point_jax.training.losses import LOSSES
from point_jax.training.optimizer import build_optimizer, build_schedule
from point_jax.training.state import StateLayout, create_train_state
from point_jax.training.step import build_step

_DATASET_SIZE = 1000  # it changes only constants of the learning-rate schedule


class Program(NamedTuple):
    """A jitted or pmapped function, its abstract arguments, and a description of their shapes."""

    function: Any
    arguments: tuple[Any, ...]
    description: str
    has_attention: bool = False

    def lower_program(self) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments)


def build_train_program(
    config: ConfigDict, platform: str, devices: Sequence[Any], person_count: int
) -> Program:
    """Returns the training step, for `person_count` person slots in each image."""
    architecture = ModelSettings(**config.model)
    model = build_model(architecture, platform, parallel.AXIS)
    variables = get_abstract_variables(model)
    image, person = _make_example_inputs(model)
    if model.features.frozen_as:
        person, image = ({ENCODED: x} for x in _make_example_features(model, variables))
    if get_external_trunk_id(architecture):
        variables = strip_trunks(model, variables)

    train_settings = config.train
    schedule = build_schedule(train_settings, _DATASET_SIZE)
    optimizer = build_optimizer(train_settings, schedule, model.get_parameter_role)
    layout = StateLayout(variables, model.get_parameter_role, platform)
    loss = train_settings.own_loss or LOSSES[train_settings.loss]
    step = build_step(model, loss, optimizer, schedule, layout, train_settings.seed, devices)
    state = jax.eval_shape(lambda v: layout.pack_state(create_train_state(v, optimizer)), variables)
    image_count = math.ceil(train_settings.batch_size / len(devices))
    people = person | {"seed": np.uint32(0)}, np.True_, np.True_
    batch = Batch(
        _add_axes(image, len(devices), image_count),
        *_add_axes(people, len(devices), image_count, person_count),
    )
    has_attention = _has_attention(model) and not model.features.frozen_as
    return Program(
        step, (state, batch), f"{image_count} images × {person_count} people", has_attention
    )


def build_encode_program(
    architecture: ModelSettings, platform: str, devices: Sequence[Any], chunk: int
) -> Program:
    """Returns ranking's feature extractor, for the largest shape of `chunk`."""
    model = build_model(architecture, platform)
    _, encode, _ = build_ranking_functions.__wrapped__(model, None, tuple(devices))
    variables = jax.eval_shape(model.optimize_for_inference, get_abstract_variables(model))
    shape = model.features.list_chunk_shapes(chunk)[-1]
    slots = _add_axes(_make_slots(model, shape), len(devices))
    description = f"{shape.images} images, {shape.people} people"
    return Program(encode, (variables, slots), description, _has_attention(model))


def build_relate_program(
    architecture: ModelSettings, platform: str, devices: Sequence[Any]
) -> Program:
    """Returns ranking's relation modules and classifier, for the smallest sets of people."""
    model = build_model(architecture, platform)
    _, _, relate = build_ranking_functions.__wrapped__(model, None)
    variables = jax.eval_shape(model.optimize_for_inference, get_abstract_variables(model))
    person, event = _make_example_features(model, variables)
    set_size, set_count = min(SET_SHAPES.items())
    people, mask = _add_axes((person, np.True_), set_count, set_size)
    replicated = NamedSharding(Mesh(np.array(devices), (parallel.AXIS,)), PartitionSpec())
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated),
        (variables, people, _add_axes(event, set_count), mask),
    )
    return Program(relate, arguments, f"{set_count} images × {set_size} people")


def build_detect_program(
    detector: str, platform: str, devices: Sequence[Any], device_batch_size: int
) -> Program:
    """Returns DETR, for its largest batch of landscape frames."""
    dtype = resolve_dtype("auto", platform)
    detect = functools.partial(detr.detect_people, detr.build_network(platform, dtype), dtype)
    variables = jax.eval_shape(
        lambda: detr.optimize_variables(detr.initialize_variables(), dtype, platform)
    )
    image_count = detr.choose_batch_sizes(device_batch_size)[-1]
    (width, height) = (detr.FastDetr if detector == "detr_fast" else detr.Detr).frame_sizes[1]
    frames = jax.ShapeDtypeStruct((len(devices), image_count, height, width, 3), np.uint8)
    description = f"{image_count} images of {width}×{height}"
    return Program(parallel.map_forward(detect, devices), (variables, frames), description, True)


def _has_attention(model: Point) -> bool:
    return any(isinstance(trunk, TokenTrunk) for trunk in model.features.get_trunks().values())


def _make_example_features(model: Point, variables: Any) -> list[np.ndarray]:
    """Returns the encoded features of one person and of one image."""
    encode = functools.partial(model.apply, method="encode")
    encoded = jax.eval_shape(encode, variables, _make_slots(model, ChunkShape(1, 1)))
    return [np.zeros(rows.shape[1:], rows.dtype) for rows in encoded]


def _make_example_inputs(model: Point) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the inputs of one image and of one person."""
    transform = model.features.transform("body")
    image, people = transform(np.zeros((9, 9, 3), np.uint8), np.array([[1.0, 1, 5, 5]]))
    return image, {name: rows[0] for name, rows in people.items()}


def _make_slots(model: Point, shape: ChunkShape) -> Slots:
    image, person = _make_example_inputs(model)
    images, image_mask = _add_axes((image, np.True_), shape.images)
    people, person_mask, image_index = _add_axes((person, np.True_, np.int32(0)), shape.people)
    return Slots(images, people, image_mask, person_mask, image_index)


def _add_axes(tree: Any, *sizes: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype), tree)
