"""A small pretrained POINT that trains on a few hundred images in minutes, on a CPU."""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.people = 12
    config.model.update(
        trunk="resnet18",
        stages=3,
        frozen_stages=3,
        patch_size=112,
        location_widths=(4, 8, 16, 32),
        person_widths=(128, 64),
        event_width=16,
        width=128,
        classifier_width=64,
        dropout=0.5,
    )
    config.train.update(
        batch_size=4,
        steps=500,
        loss="per_image",
        optimizer="adamw",
        learning_rate=2e-4,
        weight_decay=0.05,
        schedule="cosine",
        warmup_steps=30,
        validate_every=100,
    )
    return config
