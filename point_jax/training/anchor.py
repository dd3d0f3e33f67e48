"""Chooses `train.anchor`: the better a parent explains the labels, the less may it change."""

import logging

import numpy as np
from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Split
from data_pipelines.utils.streams import raise_first_error
from point_jax.probabilities import compute_softmax
from point_jax.store.loading import load_ranker

_LOGGER = logging.getLogger(__name__)

_SAMPLE_SIZE = 32
# These were chosen on the train and val splits of events, whose labels agree with the shipped
# models, and of basketball, whose labels do not.
_PRIOR_PRECISION = 300  # the anchor times the number of images, as for a Gaussian prior
_AGREEMENT_RANGE, _MAX_FACTOR = (0.4, 0.9), 1000
_FEW_IMAGES = 100  # with more, the labels can improve even a parent that they agree with


def choose_anchor(config: ConfigDict, split: Split) -> float:
    """Returns the anchor for fine-tuning `config.train.init_from` on the training `split`."""
    records = [split[index] for index in split.sample_evenly(_SAMPLE_SIZE)]
    parent = load_ranker(config.train.init_from, config)
    rankings = raise_first_error(parent.rank_each(records))
    likelihood_ratios = [
        compute_softmax(ranking.logits.astype(np.float64))[record.is_important].mean()
        * len(record.boxes)
        for record, ranking in zip(records, rankings, strict=True)
    ]
    agreement = float(np.log(np.maximum(likelihood_ratios, 1e-9)).mean())
    anchor = compute_anchor(agreement, len(split.labelled_indices))
    _LOGGER.info(
        f"The parent finds the labels {np.exp(agreement):.2g} times as likely as chance does, so "
        f"train.anchor is {anchor:g}."
    )
    return anchor


def compute_anchor(agreement: float, image_count: int) -> float:
    """`agreement` is the labels' mean log-likelihood under the parent, minus that under chance."""
    exponent = np.interp(agreement, _AGREEMENT_RANGE, (0, min(_FEW_IMAGES / image_count, 1)))
    return float(f"{_PRIOR_PRECISION * _MAX_FACTOR**exponent / image_count:.2g}")
