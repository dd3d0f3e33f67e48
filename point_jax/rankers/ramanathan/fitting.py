"""Trains the key-actor model on the events of clips, without importance labels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Bool

from data_pipelines.inputs import stack_padded
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import iter_batches
from point_jax.models.key_actor import KeyActor, KeyActorOutput, compute_squared_hinge
from point_jax.rankers.ramanathan.clips import Clip, get_padded_shape, stack_clips

WIDTH = 256
_BATCH_SIZE = 8
_EPOCHS, _MIN_STEPS = 10, 200
_VALIDATION_COUNT = 10
_LEARNING_RATE = 1e-3
# Without track dropout, the model may recognize one event by the absence of all others, and never
# learn to attend to its actor.
_TRACK_DROPOUT_RATE = 0.15


class LabelledClip(NamedTuple):
    """A clip, with each frame's event as a one-hot vector."""

    clip: Clip
    is_event: Bool[np.ndarray, "frames events"]


def fit_events(
    train: Sequence[LabelledClip], val: Sequence[LabelledClip], seed: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the parameters with the lowest loss on `val`, and their step and loss."""
    model = KeyActor(train[0].is_event.shape[1], WIDTH)
    shape = get_padded_shape([example.clip for example in (*train, *val)])
    steps = max(_MIN_STEPS, math.ceil(_EPOCHS * len(train) / _BATCH_SIZE))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1),
        optax.adamw(optax.cosine_decay_schedule(_LEARNING_RATE, steps)),
    )

    def build_batch(examples: Sequence[LabelledClip]) -> LabelledClip:
        clips, events = zip(*examples, strict=True)
        return LabelledClip(
            stack_clips(clips, _BATCH_SIZE, *shape), stack_padded(events, _BATCH_SIZE, shape[0])
        )

    @jax.jit
    def compute_loss(params: Any, batch: LabelledClip) -> jax.Array:
        output = model.apply({"params": params}, *batch.clip)
        assert isinstance(output, KeyActorOutput)
        return compute_squared_hinge(output.event_scores, jax.numpy.asarray(batch.is_event))

    @jax.jit
    def run_step(params: Any, state: Any, batch: LabelledClip) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(compute_loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def compute_val_loss(params: Any) -> float:
        parts = list(iter_batches(val, _BATCH_SIZE))
        losses = [compute_loss(params, build_batch(part)) for part in parts]
        return float(np.average(losses, weights=list(map(len, parts))))

    params = jax.jit(model.init)(jax.random.key(seed), *build_batch(train[:1]).clip)["params"]
    state = optimizer.init(params)
    rng = np.random.default_rng(seed)
    best, best_metrics = params, {"step": 0, "val_loss": math.inf}
    for step in create_progress_bar("Fitting", steps, range(1, steps + 1), unit="step"):
        indices = rng.choice(len(train), min(_BATCH_SIZE, len(train)), replace=False)
        batch = build_batch([train[index] for index in indices])
        batch.clip.mask[:] &= rng.random((_BATCH_SIZE, 1, shape[1])) >= _TRACK_DROPOUT_RATE
        params, state = run_step(params, state, batch)
        is_validated = step % math.ceil(steps / _VALIDATION_COUNT) == 0 or step == steps
        if is_validated and (loss := compute_val_loss(params)) < best_metrics["val_loss"]:
            best, best_metrics = params, {"step": step, "val_loss": loss}
    return jax.device_get(best), best_metrics
