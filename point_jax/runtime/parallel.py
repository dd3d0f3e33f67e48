"""Data parallelism. No other module calls `jax.pmap`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"

Tree = TypeVar("Tree")


def get_local_device_count() -> int:
    """Returns the number of this process's devices."""
    return jax.local_device_count()


def replicate_tree(tree: Tree) -> Tree:
    """Puts a full copy of the arrays on each of this process's devices."""
    return jax.device_put(tree, _build_sharding())


def copy_tree(tree: Tree) -> Tree:
    """Returns a copy that stays valid after the buffers of `tree` are donated."""
    return jax.device_put(tree, may_alias=False)


def shard_batch(batch: Tree) -> Tree:
    """Splits the leading axis evenly over this process's devices, adding a device axis."""
    split = jax.tree.map(lambda x: x.reshape(get_local_device_count(), -1, *x.shape[1:]), batch)
    return jax.device_put(split, _build_sharding(AXIS))


def map_update(
    update: Callable[[Any, Any], Any], devices: Sequence[Any] | None = None
) -> Callable[[Any, Any], Any]:
    """Maps `update(state, shard)` over `devices`, by default those of all processes.

    Every device must return the same result. The state is donated.
    """
    return jax.pmap(
        update, AXIS, in_axes=(None, 0), out_axes=None, devices=devices, donate_argnums=0
    )


def map_forward(
    forward: Callable[[Any, Any], Any], devices: Sequence[Any] | None = None
) -> Callable[[Any, Any], Any]:
    """Maps `forward(variables, shard)` over `devices`, by default those of this process.

    It waits for no other process. Inputs and results have a leading axis of devices.
    """
    return jax.pmap(forward, AXIS, in_axes=(None, 0), devices=devices or jax.local_devices())


def _build_sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(jax.local_devices(), (AXIS,)), PartitionSpec(*axes))
