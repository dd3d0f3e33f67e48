"""Converts logits to probabilities, for NumPy and JAX arrays. SciPy is too slow to import."""

import numpy as np

from data_pipelines.boxes import get_array_namespace
from point_jax.results import Scores

_MIN_CONFIDENCE = 0.01  # keeps the logarithm finite


def compute_sigmoid(logits: Scores) -> Scores:
    xp = get_array_namespace(logits)
    return xp.exp(-xp.logaddexp(0, -logits))


def compute_softmax(logits: Scores) -> Scores:
    weights = get_array_namespace(logits).exp(logits - logits.max())
    return weights / weights.sum()


def compute_confidence_penalties(confidence: Scores) -> Scores:
    """Returns how far each confidence's logarithm is below the highest, or 0 where it is NaN."""
    logarithms = np.log(np.maximum(confidence, _MIN_CONFIDENCE))
    return np.fmax(np.fmax.reduce(logarithms) - logarithms, 0)


ACTIVATIONS = {"sigmoid": compute_sigmoid, "softmax": compute_softmax}
