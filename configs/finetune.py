"""Fine-tunes the paper's model, such as a converted one, on a few hundred images.

Name the model with --config.train.init_from. Its trunks are frozen.
"""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.update(frozen_stages=4, batch_norm="frozen")
    config.train.update(
        steps=300,
        optimizer="adamw",
        learning_rate=2e-5,
        weight_decay=0.05,
        schedule="cosine",
        warmup_steps=20,
        validate_every=100,
    )
    return config
