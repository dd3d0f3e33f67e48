"""The one-pass model, which is not the paper's: all people in an image share one trunk pass.

The settings were chosen on two small datasets. docs/networks.md describes the model.
"""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.people = 0  # trains on all people, as each additional one costs almost nothing
    config.model.update(
        features="one_pass",
        # ResNet-50 on a smaller frame was no better on faces, and worse on bodies.
        trunk="resnet18",
        # Three stages give a stride of 16. Adding the finer maps did not help.
        stages=3,
        frozen_stages=2,
        batch_norm="frozen",
        frame_size=640,
        width=128,
        classifier_width=64,
        # Heavy dropout of appearance, with extra weight on geometry, helped on both datasets.
        dropout=0.8,
    )
    config.train.update(
        batch_size=4,
        steps=500,
        # Like the metric, this loss compares people within an image. It beat the per-person loss.
        loss="per_image",
        optimizer="adamw",
        learning_rate=1e-3,
        # A higher trunk learning rate helped on faces and hurt on bodies, so it is low.
        trunk_rate=0.04,
        weight_decay=0.05,
        schedule="cosine",
        warmup_steps=30,
        validate_every=100,
    )
    config.eval.chunk = 8
    return config
