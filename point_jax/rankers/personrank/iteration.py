"""PersonRank's power iteration, for many padded graphs at once."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from data_pipelines.packing import dispatch_by_shape

TOLERANCE, MAX_ITERATIONS = 1e-6, 1000

# The only compiled sizes. A batch takes about 0.5 MB, so it fits in the CPU cache.
_PADDED_SIZES = (8, 16, 24, 32, 40, 52, 64, 128, 256, 512, 1024)
_EDGES_PER_BATCH, _MAX_GRAPHS = 2**17, 256


class Graph(NamedTuple):
    """One graph. `messages[j, i]` ≥ 0 goes from j to i, and `regional` is Σ_k H[k,i]."""

    messages: Float[np.ndarray, "people people"]
    regional: Float[np.ndarray, " people"] | float = 0.0


@jax.jit
def iterate_scores(
    messages: Float[Array, "*graphs people people"],
    regional: Float[Array, "*graphs people"],
    mask: Bool[Array, "*graphs people"],
    alpha: float = 0.85,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Float[Array, "*graphs people"], Int[Array, ""]]:
    """Returns the fixed point of this equation, and how many iterations the slowest graph took.

        λ_i = (1 − α)/N + α · (Σ_k H[k,i] + Σ_j M[j,i] · λ_j / C_j),   C_j = Σ_n M[j,n]

    A sender with C_j = 0 distributes its score uniformly. A graph stops once its relative change
    is below `tolerance`, so the other graphs in the batch do not affect it. Padding gets 0.
    """
    uniform = mask / jnp.maximum(mask.sum(-1, keepdims=True), 1)
    messages = jnp.where(mask[..., :, None] & mask[..., None, :], messages, 0)
    outgoing = messages.sum(-1, keepdims=True)
    transitions = jnp.where(outgoing > 0, messages / outgoing, uniform[..., None, :])
    prior = (1 - alpha) * uniform + alpha * jnp.where(mask, regional, 0)

    def apply_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scores, is_active, count = state
        incoming = (transitions * scores[..., :, None]).sum(-2)
        updated = jnp.where(is_active, prior + alpha * incoming, scores)
        change, size = (jnp.abs(x).sum(-1, keepdims=True) for x in (updated - scores, updated))
        return updated, change > tolerance * size, count + 1

    # This start already has the fixed point's sum, which would otherwise converge only at rate α.
    start = (prior / (1 - alpha), mask.any(-1, keepdims=True), jnp.zeros((), int))
    scores, _, count = jax.lax.while_loop(
        lambda state: state[1].any() & (state[2] < max_iterations), apply_step, start
    )
    return scores, count


def run_power_iteration(
    graphs: Sequence[Graph], alpha: float
) -> list[Float[np.ndarray, " people"]]:
    """Returns λ of each graph. Graphs of similar size are padded and iterated together."""

    def get_padded_size(graph: Graph) -> int:
        return _PADDED_SIZES[bisect.bisect_left(_PADDED_SIZES, len(graph.messages))]

    def get_batch_size(size: int) -> int:
        return min(max(_EDGES_PER_BATCH // size**2, 1), _MAX_GRAPHS)

    def dispatch_batch(size: int, batch: list[Graph]) -> Array:
        shape = (get_batch_size(size), size)
        messages = np.zeros((*shape, size), np.float32)
        regional, mask = np.zeros(shape, np.float32), np.zeros(shape, bool)
        for row, graph in enumerate(batch):
            count = len(graph.messages)
            messages[row, :count, :count], regional[row, :count] = graph
            mask[row, :count] = True
        return iterate_scores(messages, regional, mask, alpha)[0]

    outputs = dispatch_by_shape(graphs, get_padded_size, get_batch_size, dispatch_batch)
    return [
        np.asarray(scores)[row, : len(graphs[index].messages)]
        for index, (scores, row) in sorted(outputs.items())
    ]
