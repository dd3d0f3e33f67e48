"""Ranks with PersonRank: each cue's graph, their fusion, and the fused graph."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from point_jax.rankers.base import RANKERS
from point_jax.rankers.fitted.base import FitResult, FittedRanker
from point_jax.rankers.fitted.features import ImageFeatures
from point_jax.rankers.personrank import edges
from point_jax.rankers.personrank.cues import Cue, compute_cue_scores
from point_jax.rankers.personrank.iteration import Graph, run_power_iteration
from point_jax.rankers.personrank.svms import fit_personrank
from point_jax.results import Scores


@RANKERS.register("personrank")
class PersonRank(FittedRanker):
    """Ranks by the fused graph. The scores are its λ, which sum to 1, and the logits are R."""

    setting_prefixes = ("personrank", "train.seed")

    @staticmethod
    def fit_weights(
        train: Sequence[ImageFeatures], val: Sequence[ImageFeatures], config: ConfigDict, seed: int
    ) -> FitResult:
        return fit_personrank(train, val, config, seed)

    def score_images(self, batch: Sequence[ImageFeatures]) -> list[tuple[Scores, Scores]]:
        cues = [Cue.from_fit_result(self.fit_result, name) for name in self.fit_result.features]
        alpha, q = self.fit_result.choices["alpha"], self.fit_result.arrays["q"]
        by_cue = compute_cue_scores(cues, batch, alpha)
        h = edges.MESSAGE_FUNCTIONS["sigmoid"]
        graphs = [Graph(h(edges.compute_differences(scores, q))) for scores in by_cue]
        final = run_power_iteration(graphs, alpha)
        fused = [(scores * q).sum(axis=1) for scores in by_cue]
        return [(scores.astype(np.float64), r) for scores, r in zip(final, fused, strict=True)]
