"""The learning-rate schedule and the optimizer."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from flax.traverse_util import path_aware_map

from point_jax.config import TrainSettings
from point_jax.models.point import Role


def count_total_steps(config: TrainSettings, image_count: int) -> int:
    """Returns the length of a run on `image_count` training images."""
    return config.steps or _convert_epochs_to_steps(config.epochs, config, image_count)


def build_schedule(config: TrainSettings, image_count: int) -> optax.Schedule:
    """Returns the learning rate as a function of the step, including the linear warm-up."""
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(
            config.learning_rate, count_total_steps(config, image_count)
        )
    else:
        period = _convert_epochs_to_steps(config.halving_epochs, config, image_count)
        decay = optax.exponential_decay(config.learning_rate, period, 0.5, staircase=True)
    return lambda step: decay(step) * jnp.minimum(1, (step + 1) / (config.warmup_steps + 1))


def build_optimizer(
    config: TrainSettings, schedule: optax.Schedule, get_role: Callable[[Any], Role]
) -> optax.GradientTransformation:
    """Returns the optimizer. Frozen parameters get no update, no weight decay and no state."""
    if config.optimizer == "adamw":
        optimizer = optax.adamw(schedule, weight_decay=config.weight_decay)
    else:  # as in PyTorch, the decay joins the gradient before the momentum
        decay = optax.add_decayed_weights(config.weight_decay)
        optimizer = optax.chain(decay, optax.sgd(schedule, config.momentum))
    if config.anchor:
        optimizer = optax.chain(_add_anchor_gradient(config.anchor), optimizer)
    partitions: dict[Any, optax.GradientTransformation] = {
        "new": optimizer,
        "trunk": optax.chain(optimizer, optax.scale(config.trunk_rate)),
        "frozen": optax.set_to_zero(),
    }

    def label_parameters(params: Any) -> Any:
        return path_aware_map(lambda path, _: get_role(path), params)

    return optax.partition(partitions, label_parameters)


def _add_anchor_gradient(strength: float) -> optax.GradientTransformation:
    """Adds the gradient of an L2 penalty toward the initial parameters, which are its state."""

    def update_gradients(gradients: Any, initial: Any, params: Any = None) -> tuple[Any, Any]:
        displacement = optax.tree.sub(params, initial)
        return optax.tree.add_scale(gradients, strength, displacement), initial

    return optax.GradientTransformation(lambda params: params, update_gradients)


def _convert_epochs_to_steps(epochs: int, config: TrainSettings, image_count: int) -> int:
    return math.ceil(epochs * image_count / config.batch_size)
