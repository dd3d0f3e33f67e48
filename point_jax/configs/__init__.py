"""The shipped configs, to start from: `from point_jax.configs import fast`."""

import importlib
import pkgutil
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from point_jax.config import default_config, overridden

# In the wheel, the configs are in this directory. In a checkout, they are in configs/.
_CHECKOUT = Path(__file__).parents[2]
if not Path(__file__).with_name("demo.py").exists():
    __path__.append(str(_CHECKOUT / "configs"))


def read_config(file: str | Path) -> ConfigDict:
    """Returns the config that a file's `get_config()` creates.

    Args:
        file: A Python file, or the name of a shipped config, such as "demo". Outside a checkout,
            "configs/demo.py" also selects the shipped "demo".
    """
    shipped = sorted(module.name for module in pkgutil.iter_modules(__path__))
    checkout_paths = [Path("configs", f"{name}.py") for name in shipped]
    if not Path(file).is_file() and Path(file) in checkout_paths:
        file = Path(file).stem  # the checkout's path, from outside a checkout
    if not Path(file).is_file() and str(file) not in shipped:
        raise UserError(
            f"There is no config file {file}; give one, or one of {', '.join(shipped)}."
        )
    try:
        if Path(file).is_file():
            config = runpy.run_path(str(file))["get_config"]()
        else:
            config = importlib.import_module(f"{__name__}.{file}").get_config()
        return overridden(default_config(), config.to_dict())
    except Exception as error:  # raised by user code
        raise UserError(f"{file}: get_config() failed: {error}") from None
