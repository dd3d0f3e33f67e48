import numpy as np
import scipy.special

from point_jax.rankers.clarity import ClarityInputs, fit_clarity, predict_clarity


def generate_examples(image_count, rng):
    """Returns examples, and the probability of a main person, which grows with the logit margin."""
    margins = rng.uniform(0, 4, image_count)
    examples = [
        ClarityInputs(np.array([margin, 0, 0]), rng.normal(size=(3, 5)), rng.normal(size=4))
        for margin in margins
    ]
    return examples, scipy.special.expit(2 * margins - 3)


def test_fit_clarity_recovers_label_probabilities():
    rng = np.random.default_rng(0)
    examples, probabilities = generate_examples(3000, rng)
    weights = fit_clarity(examples, (rng.random(3000) < probabilities).astype(float))
    examples, probabilities = generate_examples(200, rng)
    errors = [predict_clarity(example, weights) for example in examples] - probabilities
    assert np.abs(errors).mean() < 0.03
