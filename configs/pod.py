"""The paper's model with a batch that grows with the pod. NOT YET VALIDATED on the papers' data.

The learning rate grows with the square root of the batch size. Linear scaling would give 0.17 at
256 images, which is far too high for fine-tuning a pretrained ResNet. Raising the momentum from 0.5
to 0.9 makes up most of the difference in the effective step size.
"""

import math

import jax
from ml_collections import ConfigDict

from point_jax.config import default_config

IMAGES_PER_CHIP = 4  # the maximum for a TPU v5e's 16 GB
MAX_BATCH_SIZE = 256  # an NCAA epoch is 38 such batches


def get_config() -> ConfigDict:
    config = default_config()
    batch_size = min(IMAGES_PER_CHIP * jax.device_count(), MAX_BATCH_SIZE)
    config.data.path = "data/ncaa"
    config.train.update(
        batch_size=batch_size,
        learning_rate=config.train.learning_rate * math.sqrt(batch_size / config.train.batch_size),
        momentum=0.9,
        warmup_steps=200,
        log_every=10,
        checkpoint_every=100,
        validate_every=200,
    )
    return config
