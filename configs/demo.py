"""A tiny POINT that trains from random weights on the built-in synthetic scenes."""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.path = "scenes"
    config.model.update(
        trunk="resnet18",
        weights="random",
        trunk_width=8,
        stages=1,
        patch_size=16,
        location_widths=(4, 4),
        person_widths=(32, 32),
        event_width=16,
        width=64,
        submodules=8,
        modules=2,
        classifier_width=32,
    )
    config.train.update(
        batch_size=16,
        steps=500,
        optimizer="adamw",
        learning_rate=3e-3,
        schedule="cosine",
        warmup_steps=50,
        validate_every=100,
    )
    config.personrank.update(
        trunk="resnet18", weights="random", trunk_width=16, stages=2, patch_size=32
    )
    config.eval.chunk = 128
    return config
