"""The paper's model and recipe on the NCAA Basketball Image dataset."""

from ml_collections import ConfigDict

from point_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.path = "data/ncaa"
    config.train.epochs = 200
    return config
