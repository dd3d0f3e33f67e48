"""The one-pass model on a frozen DINOv2, for a custom dataset of a few hundred images.

The trunk runs once on each image before the first step. docs/networks.md gives the reasons.
"""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.people = 32  # everyone in most images, and a sample of a crowd
    config.model.update(
        features="tokens",
        trunk="dinov2_small",
        weights="dinov2",
        frozen_stages=4,
        frame_size=448,
        width=64,
        classifier_width=32,
        dropout=0.9,
    )
    config.train.update(
        batch_size=16,
        steps=200,
        loss="per_image",
        optimizer="adamw",
        learning_rate=3e-4,
        weight_decay=0.05,
        schedule="cosine",
        warmup_steps=20,
    )
    config.eval.chunk = 4
    return config
