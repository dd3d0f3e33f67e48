"""One training step: forward, backward and update, compiled as one program over all devices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict
from jaxtyping import Array, Bool, Float

from data_pipelines.inputs import Batch
from point_jax.models.build import Variables
from point_jax.models.point import Point
from point_jax.runtime import collectives, parallel
from point_jax.training.losses import Loss
from point_jax.training.state import StateLayout, TrainState


class StepMetrics(NamedTuple):
    """The metrics of one step. A step that is not finite leaves the state unchanged."""

    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]
    is_finite: Bool[Array, ""]


def compute_local_gradients(
    model: Point, loss: Loss, variables: Variables, batch: Batch, dropout_key: Array | None = None
) -> tuple[Float[Array, ""], Any, Any]:
    """Returns this device's term of the mean loss, its gradient, and the new batch statistics.

    The caller sums the first two over the devices. Whatever a module sows into "losses" is added
    to the loss.
    """
    labels, mask = jnp.asarray(batch.labels), jnp.asarray(batch.mask)
    image_count = mask.any(axis=1).sum()

    def divide_by_global_count(total: Array, count: Array) -> Array:
        return total / jax.lax.psum(count, parallel.AXIS)

    def stop_frozen_gradient(path: Any, value: Array) -> Array:
        return jax.lax.stop_gradient(value) if model.get_parameter_role(path) == "frozen" else value

    def compute_local_loss(params: Any) -> tuple[Array, Any]:
        logits, mutated = model.apply(
            variables | {"params": path_aware_map(stop_frozen_gradient, params)},
            batch,
            train=True,
            rngs={} if dropout_key is None else {"dropout": dropout_key},
            mutable=["batch_stats", "losses"],
        )
        main_loss = loss(logits, labels, mask)
        local_loss = (
            divide_by_global_count(*main_loss) if isinstance(main_loss, tuple) else jnp.zeros(())
        )
        # A scalar is a mean over this device's images, so it is weighted by their unmasked count.
        scalars = jax.tree.leaves(mutated.get("losses", {}))
        if not isinstance(main_loss, tuple):
            scalars.append(main_loss)
        for scalar in scalars:
            local_loss += divide_by_global_count(jnp.mean(scalar) * image_count, image_count)
        return local_loss, mutated["batch_stats"]

    (local_loss, stats), gradients = collectives.merge_psums(
        lambda: jax.value_and_grad(compute_local_loss, has_aux=True)(variables["params"])
    )
    return local_loss, gradients, stats


def build_step(
    model: Point,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    schedule: optax.Schedule,
    layout: StateLayout,
    seed: int = 0,
    devices: Sequence[Any] | None = None,
) -> Callable[[TrainState, Batch], tuple[TrainState, StepMetrics]]:
    """Returns the pmapped step.

    It consumes a replicated state that `layout` has packed, and takes a batch from
    `parallel.shard`. `devices` defaults to those of all processes.
    """

    def run_step(state: TrainState, batch: Batch) -> tuple[TrainState, StepMetrics]:
        params, count = state.variables["params"], state.training["updates"]
        key = jax.random.fold_in(jax.random.key(seed), count)
        key = jax.random.fold_in(key, jax.lax.axis_index(parallel.AXIS))
        variables = layout.unpack_variables(state.variables)
        local_loss, gradients, stats = compute_local_gradients(model, loss, variables, batch, key)
        gradients = flatten_dict(layout.params.pack_tree(gradients), keep_empty_nodes=True)
        trained = {
            path: x for path, x in gradients.items() if model.get_parameter_role(path) != "frozen"
        }
        stats = broadcast_statistics(layout.batch_stats.pack_tree(stats), batch)
        # The sum over devices comes after differentiation; inside, it would be counted twice.
        mean_loss = jax.lax.psum(local_loss, parallel.AXIS)
        trained, buckets = collectives.sum_in_buckets(trained)

        updates, optimizer_state = optimizer.update(
            unflatten_dict(gradients | trained), state.training["optimizer"], params
        )
        new_state = TrainState(
            state.variables
            | {"params": optax.apply_updates(params, updates), "batch_stats": stats},
            {"optimizer": optimizer_state, "updates": count + 1},
        )
        # A finite norm implies finite gradients. The updated weights are checked before a save.
        norm = _compute_norm(buckets)
        arrays = jax.tree.leaves((mean_loss, norm, stats))
        is_finite = jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()
        step_metrics = StepMetrics(mean_loss, norm, jnp.asarray(schedule(count)), is_finite)
        return optax.tree.where(is_finite, new_state, state), step_metrics

    return parallel.map_update(run_step, devices)


def broadcast_statistics(stats: dict[str, Any], batch: Batch) -> dict[str, Any]:
    """Broadcasts `stats` from the lowest-index device that has unmasked images.

    `MaskedBatchNorm`'s statistics are equal on all devices, but a custom `nn.BatchNorm`'s are not.
    """
    device = jax.lax.axis_index(parallel.AXIS)
    candidate = jnp.where(batch.mask.any(), device, jnp.iinfo(device.dtype).max)
    is_first = device == jax.lax.pmin(candidate, parallel.AXIS)
    return jax.lax.psum(jax.tree.map(lambda x: jnp.where(is_first, x, 0), stats), parallel.AXIS)


def _compute_norm(arrays: Sequence[Array]) -> Float[Array, ""]:
    """Returns the L2 norm. Summing only rows first takes one GPU kernel for each array, not two."""
    matrices = map(jnp.atleast_2d, arrays)
    row_sums = [jnp.square(x).reshape(len(x), -1).sum(axis=1) for x in matrices]
    return jnp.sqrt(jax.lax.optimization_barrier(jnp.concatenate(row_sums)).sum())
