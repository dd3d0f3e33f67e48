"""POINT: features of people and event, relation modules, and a classifier."""

import inspect
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from data_pipelines.inputs import ENCODED, Batch, Slots
from point_jax.models.features import Features, get_child_variables, replace_child_variables
from point_jax.models.layers import (
    HIGHEST_PRECISION,
    MaskedBatchNorm,
    apply_dense,
    kaiming_fan_out,
    make_torch_initializer,
)

Role = Literal["frozen", "trunk", "new"]
FACE_LOCATOR_PATH = ("features", "face_locator")


class Classifier(nn.Module):
    """Outputs two logits per person; class 1 is "important"."""

    width: int
    axis_name: str | None

    @nn.compact
    def __call__(
        self, people: Float[Array, "slots width"], mask: Bool[Array, " slots"], train: bool
    ) -> Float[Array, "slots 2"]:
        hidden = nn.Dense(
            self.width,
            precision=HIGHEST_PRECISION,
            kernel_init=kaiming_fan_out,
            bias_init=make_torch_initializer(people.shape[-1]),
            name="hidden",
        )(jnp.where(mask[:, None], people, 0))
        hidden = MaskedBatchNorm(train, self.axis_name, name="norm")(hidden, mask)
        return apply_dense(hidden, 2, "logits")


class Point(nn.Module):
    """The complete model. Training uses `__call__`; inference uses `encode` and `relate`.

    Attributes:
        features: The feature extractor.
        relation: The stacked relation modules. With none, this is the paper's Base.
        classifier_width: The size of the classifier's hidden layer.
        axis_name: The axis of devices over which training shares batch statistics.
    """

    features: Features
    relation: tuple[nn.Module, ...]
    classifier_width: int
    axis_name: str | None = None

    def setup(self) -> None:
        self.classifier = Classifier(self.classifier_width, self.axis_name)

    def __call__(self, batch: Batch, train: bool = False) -> Float[Array, "images people 2"]:
        """Returns two logits for each person of a batch; the second is for "important"."""
        mask = jnp.asarray(batch.mask)
        image_count, person_count = mask.shape
        slots = Slots(
            images=batch.images,
            people=jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch.people),
            image_mask=mask.any(axis=1),
            person_mask=mask.ravel(),
            image_index=jnp.arange(image_count).repeat(person_count),
        )
        features, events = self.encode(slots, train)
        seeds = jnp.asarray(batch.people["seed"]) if train and "seed" in batch.people else None
        people = features.reshape(image_count, person_count, -1)
        return self.relate(people, events, mask, train, seeds)

    def encode(
        self, slots: Slots, train: bool = False
    ) -> tuple[Float[Array, "slots width"], Float[Array, "images scene"]]:
        """Returns the float32 features of the people and the events in flat, masked slots."""
        if ENCODED in slots.people:
            return jnp.asarray(slots.people[ENCODED]), jnp.asarray(slots.images[ENCODED])
        return self.features(slots, train)

    def relate(
        self,
        people: Float[Array, "images people width"],
        events: Float[Array, "images scene"],
        mask: Bool[Array, "images people"],
        train: bool = False,
        seeds: UInt32[Array, "images people"] | None = None,
    ) -> Float[Array, "images people 2"]:
        """Returns the float32 logits of padded, masked sets of features."""
        people, events = self.features.embed_people(people, events, mask, seeds)
        for module in self.relation:
            takes_train = "train" in inspect.signature(module.__call__).parameters
            options = {"train": train} if takes_train else {}
            people = module(people, events, mask, **options)
        logits = self.classifier(people.reshape(mask.size, -1), mask.ravel(), train)
        return logits.reshape(*mask.shape, 2)

    @nn.nowrap
    def get_parameter_role(self, path: tuple[str, ...]) -> Role:
        """Returns the optimizer partition of the parameter at `path`."""
        if path[:2] == FACE_LOCATOR_PATH:
            return "frozen"
        trunk = self.features.get_trunks().get(path[1]) if path[0] == "features" else None
        if trunk is None:
            return "new"
        return "frozen" if trunk.is_frozen(path[2:]) else "trunk"

    @nn.nowrap
    def optimize_for_inference(
        self, variables: dict[str, Any], platform: str | None = None
    ) -> dict[str, Any]:
        """Returns variables that compute the same scores faster, and cannot be trained.

        Args:
            variables: The trained variables.
            platform: With "cpu", the result is further optimized, and is meant only for a CPU.
        """
        feature_variables = get_child_variables("features", variables)
        feature_variables = self.features.optimize_for_inference(feature_variables)
        if platform == "cpu":
            feature_variables = self.features.optimize_for_cpu(feature_variables)
        return replace_child_variables("features", variables, feature_variables)
