"""Fits q, the weight of each cue in PersonRank's fused score. The paper does not say how."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

_PENALTY = 0.01  # keeps q finite where one cue is always right


def fit_fusion(
    scores: Sequence[Float[np.ndarray, "people cues"]],
    important: Sequence[Bool[np.ndarray, " people"]],
) -> Float[np.ndarray, " cues"]:
    """Returns the q ≥ 0 that minimizes the softmax cross-entropy of each image's important people.

    A softmax emphasizes the closest competitors, who determine the ranking. A pairwise loss is
    dominated by the many bystanders, whom any cue ranks last, and underweights the best cue.
    """
    import scipy.optimize  # late, as ranking does not need it

    def compute_loss_and_gradient(q: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _PENALTY * q @ q, 2 * _PENALTY * q
        for rows, labels in zip(scores, important, strict=True):
            log_probabilities = scipy.special.log_softmax(rows @ q)
            loss -= log_probabilities[labels].mean()
            gradient += np.exp(log_probabilities) @ rows - rows[labels].mean(axis=0)
        return loss, gradient

    start = np.ones(scores[0].shape[1])
    bounds = [(0, None)] * len(start)
    return scipy.optimize.minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds).x
