"""Merges all-reduces, since each one costs a GPU a kernel and a round trip between devices."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from point_jax.runtime.parallel import AXIS

# XLA would copy smaller buckets again, to merge them into all-reduces of up to 30 MB.
_MIN_BUCKET_BYTES = 16 * 2**20


def sum_in_buckets(tree: Any) -> tuple[Any, list[Array]]:
    """Computes `psum(tree)`, with one all-reduce for each bucket of leaves.

    Returns:
        The sum, and the same elements in the fewest available arrays, for a cheap norm.
    """
    leaves, structure = jax.tree.flatten(tree)
    if jax.lax.axis_size(AXIS) == 1:
        return tree, leaves
    buckets: list[list[int]] = [[]]
    for index in sorted(range(len(leaves)), key=lambda index: -leaves[index].nbytes):
        if sum(leaves[member].nbytes for member in buckets[-1]) >= _MIN_BUCKET_BYTES:
            buckets.append([])
        buckets[-1].append(index)
    flat_totals = []
    for bucket in buckets:
        totals, flat = _sum_concatenated([leaves[index] for index in bucket])
        flat_totals += flat
        for index, total in zip(bucket, totals, strict=True):
            leaves[index] = total
    return jax.tree.unflatten(structure, leaves), flat_totals


def merge_psums(function: Callable[[], Any]) -> Any:
    """Calls `function`, with one all-reduce for each set of `psum`s that are ready together.

    XLA merges only all-reduces that are adjacent in program order, so each trunk would exchange
    its batch statistics alone. This reorders the traced program so that they advance in lockstep.
    A `psum` inside a nested `jit` or control flow is left as it is.
    """
    if jax.lax.axis_size(AXIS) == 1:
        return function()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))

    def read_value(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equations in _group_by_psum_depth(jaxpr.eqns):
        psums = []
        for equation in equations:
            if _is_psum(equation):
                psums.append(equation)
                continue
            variables = [atom for atom in equation.invars if isinstance(atom, core.Var)]
            single = jaxpr.replace(
                constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation]
            )
            results = jax.core.eval_jaxpr(single, [], *map(read_value, variables))
            values.update(zip(equation.outvars, results, strict=True))
        totals, _ = _sum_concatenated([read_value(atom) for psum in psums for atom in psum.invars])
        values.update(zip([var for psum in psums for var in psum.outvars], totals, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read_value, jaxpr.outvars))


def _group_by_psum_depth(equations: Sequence[core.JaxprEqn]) -> list[list[core.JaxprEqn]]:
    """Groups the equations by the longest chain of `psum`s on which their inputs depend."""
    depths: dict[core.Var, int] = collections.defaultdict(int)
    groups = collections.defaultdict(list)
    for equation in equations:
        inputs = (atom for atom in equation.invars if isinstance(atom, core.Var))
        depth = max((depths[variable] for variable in inputs), default=0)
        groups[depth].append(equation)
        depths.update(dict.fromkeys(equation.outvars, depth + _is_psum(equation)))
    return [groups[depth] for depth in sorted(groups)]


def _is_psum(equation: core.JaxprEqn) -> bool:
    return (
        equation.primitive.name == "psum"
        and tuple(equation.params["axes"]) == (AXIS,)
        and equation.params["axis_index_groups"] is None
    )


def _sum_concatenated(arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Returns each array's `psum`, and the result of the one all-reduce for each dtype."""
    totals, flat_totals = list(map(jnp.asarray, arrays)), []
    for dtype in dict.fromkeys(array.dtype for array in totals):
        shapes = {index: x.shape for index, x in enumerate(totals) if x.dtype == dtype}
        total = jax.lax.psum(jnp.concatenate([totals[index].ravel() for index in shapes]), AXIS)
        flat_totals.append(total)
        parts = jnp.split(total, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
        for (index, shape), part in zip(shapes.items(), parts, strict=True):
            totals[index] = part.reshape(shape)
    return totals, flat_totals
