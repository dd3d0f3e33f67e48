"""The paper's model and recipe on the Multi-scene Important People (MS) dataset."""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.path = "data/ms"
    config.train.epochs = 700
    return config
