"""POINT's relation module, with the paper's variants. In every pair, j sends and i receives."""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from point_jax.models.layers import HIGHEST_PRECISION, apply_dense, make_torch_initializer

__all__ = ["RelationModule"]

SoftmaxOver = Literal["receivers", "senders"]
Edges = Float[Array, "images r people people"]
Projected = Float[Array, "images people r head_dim"]


def compute_importance_relation(
    interaction: Edges, mask: Bool[Array, "images people"], over: SoftmaxOver = "receivers"
) -> Edges:
    """Eq. 4: each sender's outputs sum to 1. Over "senders" it is plain attention."""
    is_valid = mask[:, None, :, None] & mask[:, None, None, :]
    return nn.softmax(interaction, axis=-1 if over == "receivers" else -2, where=is_valid)


class RelationModule(nn.Module):
    """r relation submodules, side by side as one batched computation.

        P[j,i] = relu(w_P · (W_Q f_i + W_K f_j))        Eq. 5, person to person
        G[j]   = relu(w_G · (f_j + g))                  Eq. 6, event to person
        E[j,i] = softmax over i of (P[j,i] · G[j])      Eq. 7 and 4
        R_i    = Σ_j E[j,i] · W_V f_j                   Eq. 3
        f_i   ← f_i + concat(R_i of the r submodules)   Eq. 2

    Padded people neither send nor receive, and come out as zeros. E is sown as `relation`.

    Attributes:
        submodules: r, which must divide the features' width.
        event: With "link", E is a softmax of P alone and R_i gains G[i] · W_V2 g (Eq. 8).
            With "none", g is not used, and may be None.
        pair: With "dot_product", P[j,i] = relu(W_Q f_i · W_K f_j / √d_k).
        softmax_over: With "senders", E is plain attention.
    """

    submodules: int = 4
    event: Literal["prior", "link", "none"] = "prior"
    pair: Literal["additive", "dot_product"] = "additive"
    softmax_over: SoftmaxOver = "receivers"

    @nn.compact
    def __call__(
        self,
        people: Float[Array, "images people width"],
        event: Float[Array, "images width"] | None,
        mask: Bool[Array, "images people"],
    ) -> Float[Array, "images people width"]:
        """Lets the people of each image exchange messages.

        Args:
            people: Each person's feature f, padded to the same number of people in every image.
            event: Each image's event feature g.
            mask: Which people are valid, as opposed to padding.

        Returns:
            The people's new features, in the shape of `people`.
        """
        width = people.shape[-1]
        if width % self.submodules:
            raise ValueError(f"{self.submodules} submodules do not divide the width, {width}.")
        if event is None and self.event != "none":
            raise ValueError('Give an event feature, or make the module with event="none".')

        def project_features(x: Float[Array, "images people width"], name: str) -> Projected:
            return apply_dense(x, width, name).reshape(*x.shape[:2], self.submodules, -1)

        people = jnp.where(mask[..., None], people, 0)
        query, key = project_features(people, "query"), project_features(people, "key")
        interaction = self._compute_pair_interaction(query, key)
        link: Array | float = 0
        if event is not None and self.event != "none":
            scene = jnp.where(mask.any(axis=1)[:, None], event, 0)[:, None]
            prior = mask[..., None] * nn.relu(apply_dense(people + scene, self.submodules, "prior"))
            if self.event == "prior":
                interaction *= prior.transpose(0, 2, 1)[..., None]
            else:
                link = prior[..., None] * project_features(scene, "event_value")

        relation = compute_importance_relation(interaction, mask, self.softmax_over)
        self.sow("intermediates", "relation", relation)
        values = project_features(people, "value")
        received = jnp.einsum("brji,bjrd->bird", relation, values, precision=HIGHEST_PRECISION)
        return people + (received + link).reshape(people.shape)

    def _compute_pair_interaction(self, query: Projected, key: Projected) -> Edges:
        head_dim = query.shape[-1]
        if self.pair == "dot_product":
            products = jnp.einsum("bjrd,bird->brji", key, query, precision=HIGHEST_PRECISION)
            return nn.relu(products / math.sqrt(head_dim))
        # Eq. 5 is linear inside the relu, so it splits into a term for i and one for j,
        # and no people × people × width tensor is needed.
        initializer = make_torch_initializer(head_dim)
        w_p = self.param("pair_kernel", initializer, (self.submodules, head_dim))
        b_p = self.param("pair_bias", initializer, (self.submodules,))
        receiver = jnp.einsum("bird,rd->bri", query, w_p, precision=HIGHEST_PRECISION)
        sender = jnp.einsum("bjrd,rd->brj", key, w_p, precision=HIGHEST_PRECISION)
        return nn.relu(sender[..., :, None] + receiver[..., None, :] + b_p[None, :, None, None])
