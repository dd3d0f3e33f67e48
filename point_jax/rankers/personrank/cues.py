"""Builds the graph of each of PersonRank's cues, and computes its scores."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from point_jax.rankers.fitted.base import FitResult
from point_jax.rankers.fitted.features import ImageFeatures
from point_jax.rankers.personrank import edges
from point_jax.rankers.personrank.iteration import Graph, run_power_iteration


@dataclasses.dataclass(frozen=True)
class Cue:
    """The fitted parameters of one cue's graph.

    The attention cue has `c` instead of `w` and `h`. Without `delta`, there are no hyper-edges.
    """

    name: str
    w: edges.Weights | None = None
    delta: edges.Weights | None = None
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_fit_result(cls, fit_result: FitResult, name: str) -> Self:
        w = fit_result.arrays.get(f"{name}.w")
        delta = fit_result.arrays.get(f"{name}.delta")
        return cls(name, w, delta, fit_result.choices[name])

    def compute_messages(self, example: ImageFeatures) -> edges.Pairs:
        features = example.get_cue_features(self.name)
        if self.w is None:
            return edges.compute_attention_messages(features, self.choices["c"])
        responses = (
            edges.compute_distances if self.name == "appearance" else edges.compute_differences
        )
        return edges.MESSAGE_FUNCTIONS[self.choices["h"]](responses(features, self.w))

    def build_graph(self, example: ImageFeatures) -> Graph:
        features = example.get_cue_features(self.name)
        if self.delta is None or (self.name == "attention" and not features[:, 2:].any()):
            # The attention cue omits its hyper-edges if nobody has a yaw, so all scores are equal.
            return Graph(self.compute_messages(example))
        contrasts = edges.compute_quadrant_contrasts(features, example.record.boxes)
        return Graph(self.compute_messages(example), (contrasts * self.delta).sum(axis=1))


def compute_cue_scores(
    cues: Sequence[Cue], examples: Sequence[ImageFeatures], alpha: float
) -> list[Float[np.ndarray, "people cues"]]:
    """Returns N·λ of each cue for each image, so that uniform scores are 1 for any N."""
    graphs = [cue.build_graph(example) for example in examples for cue in cues]
    scores = iter(run_power_iteration(graphs, alpha))
    return [len(example) * np.column_stack([next(scores) for _ in cues]) for example in examples]
