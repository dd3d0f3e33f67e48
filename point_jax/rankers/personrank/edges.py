"""The edges of each cue's graph. Entry [i, j] is the message from i to j.

The message functions are reconstructed from the paper's prose, without its equations.
Nothing here forms a people × people × width array.
"""

from collections.abc import Callable

import numpy as np
import scipy.special
from jaxtyping import Float
from scipy.spatial.distance import pdist, squareform

from data_pipelines.boxes import Boxes, get_box_centers

Rows = Float[np.ndarray, "people width"]
Weights = Float[np.ndarray, " width"]
Pairs = Float[np.ndarray, "people people"]

# The candidates for h, which maps a response to a message. They often rank one cue identically, and
# then the first is selected: it is bounded, so its scores combine well across cues. Messages are
# normalized per sender, so the exponential is computed as a softmax, which cannot overflow.
MESSAGE_FUNCTIONS: dict[str, Callable[[Pairs], Pairs]] = {
    "sigmoid": scipy.special.expit,
    "exp": lambda responses: scipy.special.softmax(responses, axis=1),
    "relu": lambda responses: np.maximum(responses, 0),
}


def compute_differences(features: Rows, w: Weights) -> Pairs:
    """Returns w · (φ_j − φ_i), for the spatial and action cues."""
    projected = (features * w).sum(axis=1, dtype=np.float64)  # equal people get equal sums
    return projected[None, :] - projected[:, None]


def compute_distances(features: Rows, w: Weights) -> Pairs:
    """Returns w · |φ_j − φ_i|, for the appearance cue.

    This is the weighted L1 distance over the positive weights, minus that over the negative ones.
    """
    weighted = features * w
    positive = pdist(weighted[:, w > 0], "cityblock")
    negative = pdist(weighted[:, w < 0], "cityblock")
    return squareform(positive - negative)


def compute_attention_messages(features: Float[np.ndarray, "people 4"], c: float) -> Pairs:
    """Returns exp(v_i · unit((1, c) ⊙ (f_j − f_i)) − 1). A person without a gaze sends nothing."""
    positions, gazes = features[:, :2] * [1, c], features[:, 2:]
    directions = positions[None, :] - positions[:, None]
    lengths = np.maximum(np.linalg.norm(directions, axis=-1), 1e-12)
    messages = np.exp(np.einsum("id,ijd->ij", gazes, directions) / lengths - 1)
    np.fill_diagonal(messages, 0)
    return messages * gazes.any(axis=1, keepdims=True)


def compute_quadrant_contrasts(features: Rows, boxes: Boxes) -> Rows:
    """Returns Σ_k (φ_i − γ_k), whose product with δ is the hyper-edges' Σ_k H[k,i].

    γ_k is the element-wise maximum over the others in quadrant k, of the four that meet at
    person i's center. An empty quadrant adds nothing.
    """
    centers = get_box_centers(boxes)
    # Entry [i, j] is the quadrant of j as seen from i: 1 for right, plus 2 for below.
    quadrants = (centers[None, :] >= centers[:, None]) @ [1, 2]
    np.fill_diagonal(quadrants, -1)
    summed = np.zeros_like(features)
    for person, row in enumerate(quadrants):
        for quadrant in range(4):
            members = features[row == quadrant]
            if len(members):
                summed[person] += features[person] - members.max(axis=0)
    return summed
