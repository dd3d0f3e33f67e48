"""Predicts clarity, the probability that an image has a main person, by logistic regression."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import Mask, get_array_namespace
from point_jax.probabilities import compute_sigmoid, compute_softmax
from point_jax.results import Scores

Weights = Mapping[str, np.ndarray]

_STATISTIC_COUNT = 5
# The few statistics of the scores are penalized less than the many features.
_FEATURE_GAIN, _INVERSE_PENALTY = 0.1, 0.1


class ClarityInputs(NamedTuple):
    """An image's logits, and the encoded people and scene that they came from.

    The logits outside `mask` must be low enough to have zero probability in the softmax.
    """

    logits: Scores
    people: Float[np.ndarray, "people description"]
    scene: Float[np.ndarray, " scene"]
    mask: Mask | None = None

    def to_features(self) -> Float[np.ndarray, " numbers"]:
        """Returns logit statistics, the probability-weighted person feature, and the scene."""
        logits, xp = self.logits, get_array_namespace(self.logits)
        mask = xp.ones(logits.shape, bool) if self.mask is None else self.mask
        probabilities = compute_softmax(logits)
        count = xp.maximum(mask.astype(logits.dtype).sum(), 1)
        centered = (logits - (logits * mask).sum() / count) * mask
        max_logit, max_probability = centered.max(), probabilities.max()
        entropy = max_logit - xp.log(max_probability) - probabilities @ centered
        log_std = xp.log(xp.sqrt(centered @ centered / count) + 0.1)
        statistics = xp.asarray([entropy, max_probability, xp.log(count), max_logit, log_std])
        return xp.concatenate([statistics, probabilities @ self.people, self.scene])


def predict_clarity(inputs: ClarityInputs, weights: Weights) -> Float[np.ndarray, ""]:
    """Returns the probability that the image has a main person. JAX can trace it."""
    return compute_sigmoid(inputs.to_features() @ weights["kernel"] + weights["bias"])


def fit_clarity(
    examples: Sequence[ClarityInputs], targets: Sequence[float]
) -> dict[str, np.ndarray]:
    """Fits the weights by maximum likelihood, with an L2 penalty.

    Args:
        examples: Their logits must be out-of-sample, as a model is overconfident on its training
            images.
        targets: For each image, 1 if it has a main person, 0 if not, or any value between.
    """
    from sklearn.linear_model import LogisticRegression  # late, as ranking does not need it

    rows = np.stack([example.to_features() for example in examples])
    mean = rows.mean(axis=0)
    gain = np.where(np.arange(rows.shape[1]) < _STATISTIC_COUNT, 1, _FEATURE_GAIN)
    gain = gain / (rows.std(axis=0) + 1e-6)
    scaled = (rows - mean) * gain
    # Each image is both a positive and a negative example, weighted by its target.
    labels = np.repeat([True, False], len(rows))
    weights = np.concatenate([targets, np.subtract(1, targets)])
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
    regression.fit(np.vstack([scaled, scaled]), labels, weights)
    kernel = regression.coef_[0] * gain
    return {"kernel": kernel, "bias": np.asarray(regression.intercept_[0] - mean @ kernel)}
