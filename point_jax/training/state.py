"""The training state, in the layout of checkpoints and in the packed layout of the step."""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.boxes import get_array_namespace
from point_jax.models.build import Variables
from point_jax.models.trunks.weights import KeyPath

Tree = dict[str, Any]

_HWIO_TO_OHWI, _OHWI_TO_HWIO = (3, 0, 1, 2), (1, 2, 3, 0)


class TrainState(NamedTuple):
    """`variables` are the model; `training` holds the `optimizer`'s state and its `updates`."""

    variables: Variables
    training: dict[str, Any]


def create_train_state(variables: Variables, optimizer: optax.GradientTransformation) -> TrainState:
    updates = jnp.zeros((), jnp.int32)
    return TrainState(
        variables, {"optimizer": optimizer.init(variables["params"]), "updates": updates}
    )


class TreeLayout:
    """Packs a variable collection, or any tree that mirrors it, such as gradients or momentum.

    The vectors of each group are concatenated, so that one kernel updates them all. The result
    stays at the key path of the group's first vector, which preserves its optimizer partition.
    """

    def __init__(
        self, shapes: Tree, get_group: Callable[[KeyPath], Hashable], transpose_kernels: bool
    ) -> None:
        """With `transpose_kernels`, convolution kernels are packed as OHWI instead of HWIO."""
        groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
        self._kernel_paths = []
        for path, leaf in sorted(flatten_dict(shapes).items()):
            if not hasattr(leaf, "ndim"):  # a boxed parameter of a custom module
                continue
            if leaf.ndim <= 1:
                groups[get_group(path), leaf.dtype][path] = leaf.shape
            elif leaf.ndim == 4 and path[-1] == "kernel" and transpose_kernels:
                self._kernel_paths.append(path)
        self._vector_groups: list[dict[KeyPath, tuple[int, ...]]] = list(groups.values())

    def pack_tree(self, tree: Tree) -> Tree:
        leaves = flatten_dict(tree, keep_empty_nodes=True)
        for shapes in self._vector_groups:
            vectors = [leaves.pop(path) for path in shapes]
            packed = vectors[0]
            if not _is_masked(packed):
                xp = get_array_namespace(packed)
                packed = xp.concatenate([vector.ravel() for vector in vectors])
            leaves[next(iter(shapes))] = packed
        return self._transpose_kernels(leaves, _HWIO_TO_OHWI)

    def unpack_tree(self, tree: Tree) -> Tree:
        leaves = flatten_dict(tree, keep_empty_nodes=True)
        for shapes in self._vector_groups:
            packed = leaves[next(iter(shapes))]
            if _is_masked(packed):
                leaves |= dict.fromkeys(shapes, packed)
                continue
            offsets = np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1]
            vectors = get_array_namespace(packed).split(packed, offsets)
            for (path, shape), vector in zip(shapes.items(), vectors, strict=True):
                leaves[path] = vector.reshape(shape)
        return self._transpose_kernels(leaves, _OHWI_TO_HWIO)

    def _transpose_kernels(self, leaves: dict[KeyPath, Any], axes: tuple[int, ...]) -> Tree:
        for path in self._kernel_paths:
            if not _is_masked(leaves[path]):
                leaves[path] = leaves[path].transpose(axes)
        return unflatten_dict(leaves)


class StateLayout:
    """Converts a `TrainState` between the layout of checkpoints and that of the training step.

    Attributes:
        params: The layout of the parameters and their gradients.
        batch_stats: The layout of the running statistics.
    """

    def __init__(
        self, variables: Variables, get_role: Callable[[KeyPath], Hashable], platform: str
    ) -> None:
        """`variables` may be abstract. `get_role` returns a parameter's optimizer partition."""
        # cuDNN reads OHWI, so a GPU would transpose each HWIO kernel and gradient at every step.
        self.params = TreeLayout(variables["params"], get_role, platform == "gpu")
        self.batch_stats = TreeLayout(variables["batch_stats"], lambda _: None, False)

    def pack_state(self, state: TrainState) -> TrainState:
        return self._map_state(TreeLayout.pack_tree, state)

    def unpack_state(self, state: TrainState) -> TrainState:
        return self._map_state(TreeLayout.unpack_tree, state)

    def unpack_variables(self, variables: Variables) -> Variables:
        return self._map_variables(TreeLayout.unpack_tree, variables)

    def _map_variables(
        self, convert: Callable[[TreeLayout, Tree], Tree], variables: Variables
    ) -> Variables:
        layouts = {"params": self.params, "batch_stats": self.batch_stats}
        return variables | {name: convert(layouts[name], variables[name]) for name in layouts}

    def _map_state(
        self, convert: Callable[[TreeLayout, Tree], Tree], state: TrainState
    ) -> TrainState:
        def is_params_like(node: Any) -> bool:
            return isinstance(node, dict) and node.keys() == state.variables["params"].keys()

        training = jax.tree.map(
            lambda node: convert(self.params, node) if is_params_like(node) else node,
            state.training,
            is_leaf=is_params_like,
        )
        return TrainState(self._map_variables(convert, state.variables), training)


def _is_masked(leaf: Any) -> bool:
    """Returns True for the placeholder of a parameter that another optimizer partition owns."""
    return isinstance(leaf, optax.MaskedNode)
