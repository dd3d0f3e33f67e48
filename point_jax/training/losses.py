"""The loss functions, each of which takes one device's shard of a batch.

A loss returns its sum and its number of terms, or else one mean over the unmasked images.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

Logits = Float[Array, "images people 2"]
PersonMask = Bool[Array, "images people"]
SumAndCount = tuple[Float[Array, ""], Int[Array, ""]]
Loss = Callable[[Logits, PersonMask, PersonMask], SumAndCount | Float[Array, ""]]


def compute_per_person_loss(logits: Logits, labels: PersonMask, mask: PersonMask) -> SumAndCount:
    """Computes the paper's loss, the cross-entropy of each unmasked person's two classes."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(jnp.int32))
    return losses.sum(where=mask), mask.sum()


def compute_per_image_loss(logits: Logits, labels: PersonMask, mask: PersonMask) -> SumAndCount:
    """Computes the cross-entropy of a softmax over each image's people.

    Like the metric, it is invariant to an offset that all people of an image share.
    """
    log_odds = jnp.where(mask, logits[..., 1] - logits[..., 0], -1e30)
    return -jax.nn.log_softmax(log_odds).sum(where=labels & mask), (labels & mask).sum()


LOSSES: dict[str, Loss] = {
    "per_person": compute_per_person_loss,
    "per_image": compute_per_image_loss,
}
