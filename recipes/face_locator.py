"""Trains the face locator of `bodies` on a frozen trunk's tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from data_pipelines.boxes import Boxes, get_box_centers, get_box_sizes, rescale_boxes
from data_pipelines.inputs import stack_padded
from point_jax.detectors import matching
from point_jax.models.features.face_locator import FaceLocator, compute_cell_centers

_BATCH_SIZE, _MAX_BODY_COUNT, _MAX_FACE_COUNT = 8, 6, 64
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 4e-3, 0.1, 0.2


class Example(NamedTuple):
    """An image's tokens and targets, in patches. A face is its center and its logarithmic size."""

    cells: Float[np.ndarray, "cells channels"]
    grid: Int[np.ndarray, "2"]
    faces: Float[np.ndarray, "faces 4"]
    bodies: Float[np.ndarray, "people 4"]
    body_faces: Float[np.ndarray, "people 4"]


class _Batch(NamedTuple):
    examples: Example
    face_mask: Bool[np.ndarray, "images faces"]
    body_mask: Bool[np.ndarray, "images people"]


def make_example(
    cells: np.ndarray, grid: np.ndarray, size: tuple[int, int], faces: Boxes, bodies: Boxes
) -> Example:
    """Pairs the `faces` and `bodies` of an image of `size`, which are in pixels."""
    affinity = matching.compute_face_body_affinity(faces, bodies)
    face_indices, body_indices = matching.solve_assignment(affinity)
    faces, bodies = (rescale_boxes(boxes, size, grid[::-1]) for boxes in (faces, bodies))
    targets = np.hstack([get_box_centers(faces), np.log(get_box_sizes(faces))], dtype=np.float32)
    largest = np.argsort(-targets[:, 3])[:_MAX_FACE_COUNT]
    paired_bodies = bodies[body_indices].astype(np.float32)
    return Example(cells, grid, targets[largest], paired_bodies, targets[face_indices])


def train_face_locator(examples: Sequence[Example], width: int, step_count: int) -> Any:
    """Returns the parameters of a `FaceLocator` of `width`."""
    locator, rng = FaceLocator(width), np.random.default_rng(0)
    examples = [example for example in examples if len(example.bodies)]
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, step_count // 20, step_count)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=_WEIGHT_DECAY)
    )

    @jax.jit
    def run_step(params: Any, state: Any, batch: _Batch) -> tuple[Any, Any]:
        gradients = jax.grad(_compute_loss)(params, locator, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    inputs = _get_locator_inputs(_sample_batch(examples, rng))
    params = jax.jit(locator.init)(jax.random.key(0), *inputs)["params"]
    state = optimizer.init(params)
    for _ in range(step_count):
        params, state = run_step(params, state, _sample_batch(examples, rng))
    return jax.device_get(params)


def _sample_batch(examples: Sequence[Example], rng: np.random.Generator) -> _Batch:
    """Samples images and their bodies, large ones more often, and drops random channels."""
    rows = []
    for index in rng.integers(len(examples), size=_BATCH_SIZE):
        example = examples[index]
        keys = example.body_faces[:, 3] + rng.gumbel(size=len(example.bodies))
        people = np.argsort(-keys)[:_MAX_BODY_COUNT]
        keep_mask = rng.random(example.cells.shape[1]) >= _DROPOUT
        cells = example.cells * (keep_mask / (1 - _DROPOUT)).astype(np.float32)
        rows.append(
            example._replace(
                cells=cells, bodies=example.bodies[people], body_faces=example.body_faces[people]
            )
        )
    cells, grids, faces, bodies, body_faces = zip(*rows, strict=True)
    stacked = Example(
        np.stack(cells),
        np.stack(grids),
        stack_padded(faces, _BATCH_SIZE, _MAX_FACE_COUNT),
        stack_padded(bodies, _BATCH_SIZE, _MAX_BODY_COUNT),
        stack_padded(body_faces, _BATCH_SIZE, _MAX_BODY_COUNT),
    )
    return _Batch(stacked, *(np.any(x, axis=-1) for x in (stacked.faces, stacked.bodies)))


def _get_locator_inputs(batch: _Batch) -> tuple[Any, ...]:
    image_index = jnp.arange(_BATCH_SIZE).repeat(_MAX_BODY_COUNT)
    examples = batch.examples
    return examples.cells, examples.grid, examples.bodies.reshape(-1, 4), image_index


def _compute_loss(params: Any, locator: FaceLocator, batch: Any) -> Float[Array, ""]:
    candidates: Any = locator.apply({"params": params}, *_get_locator_inputs(batch))
    examples = batch.examples

    # Each body's candidates are a mixture of Laplace distributions over its face.
    errors = _compute_errors(candidates.faces, examples.body_faces.reshape(-1, 1, 4))
    likelihoods = jax.nn.logsumexp(jax.nn.log_softmax(candidates.logits) - 4 * errors, axis=1)
    body_loss = -likelihoods.mean(where=batch.body_mask.ravel())

    # Each token on a face, or beside a small one, is also trained to propose that face.
    centers = compute_cell_centers(examples.grid, examples.cells.shape[1])[:, :, None]
    radii = jnp.maximum(jnp.exp(examples.faces[:, None, :, 2:]) / 2, 0.7)
    distances = jnp.abs((centers - examples.faces[:, None, :, :2]) / radii).max(axis=-1)
    distances = jnp.where(batch.face_mask[:, None], distances, jnp.inf)
    is_face = distances.min(axis=-1) < 1
    targets = jnp.take_along_axis(examples.faces, distances.argmin(axis=-1)[..., None], axis=1)
    box_loss = _compute_errors(candidates.token_faces, targets).sum(where=is_face)
    heat_loss = optax.sigmoid_binary_cross_entropy(candidates.token_logits, is_face).sum()
    return body_loss + (box_loss + heat_loss) / jnp.maximum(is_face.sum(), 1)


def _compute_errors(
    faces: Float[Array, "*batch 4"], targets: Float[Array, "*#batch 4"]
) -> Float[Array, "*batch"]:
    """Returns the L1 distance, with the centers in units of the target's size."""
    errors = jnp.abs(faces - targets)
    center_errors = errors[..., :2] / jnp.maximum(jnp.exp(targets[..., 2:]), 0.5)
    return center_errors.sum(axis=-1) + errors[..., 2:].sum(axis=-1) / 2
