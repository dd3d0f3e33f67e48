"""Custom code that refers to the documented classes. The stored run has its digests."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from data_pipelines.patches import PatchTransform
from point_jax.config import default_config
from point_jax.models.features import Features
from point_jax.models.layers import MaskedBatchNorm
from point_jax.models.relation import RelationModule
from point_jax.models.trunks.base import Trunk


class LinearTrunk(Trunk):
    stride = 4

    @nn.compact
    def __call__(self, x, mask, train=False):
        return MaskedBatchNorm(train, "devices")(nn.Conv(4, (4, 4), strides=4)(x), mask)


class PooledFeatures(Features):
    trunk: Trunk

    def __call__(self, slots, train=False):
        maps = self.run_trunk(self.trunk, slots.people["interior"], slots.person_mask, train)
        return maps.mean(axis=(1, 2)), jnp.zeros((len(slots.image_mask), 4))

    def transform(self, box_kind):
        return PatchTransform(8, box_kind)


def compute_softplus_loss(logits, labels, mask):
    scores = logits[..., 1] - logits[..., 0]
    return jax.nn.softplus(jnp.where(labels, -scores, scores)).sum(where=mask), mask.sum()


def get_config():
    config = default_config()
    config.data.update(path="boxes.csv", people=4)
    config.model.update(weights="random", classifier_width=4)
    config.model.own_features = PooledFeatures(LinearTrunk())
    config.model.own_relation = RelationModule(submodules=1, event="none")
    config.train.update(steps=2, log_every=1, learning_rate=0.1, own_loss=compute_softplus_loss)
    return config
