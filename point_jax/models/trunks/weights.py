"""Finds and reads pretrained weights in PyTorch's layout, on the Hugging Face hub or on disk."""

import pathlib
import re
from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from data_pipelines.errors import UserError
from point_jax.runtime import hub

KeyPath = tuple[str, ...]  # a variable's path within a module
StateDict = Mapping[str, np.ndarray]

TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?")


def locate_weights(weights: str) -> pathlib.Path:
    """Returns the file itself, or downloads that of `user/name` or `user/name@revision`."""
    file = pathlib.Path(weights).expanduser()
    if file.is_file():
        return file
    if not _HUB_NAME.fullmatch(weights) or file.suffix == ".safetensors":
        raise UserError(f"{weights!r} is not a file, a hub name, or a name that this trunk knows")
    return hub.download_file(weights, _FILE)


def read_state_dict(file: pathlib.Path) -> StateDict:
    """Returns the arrays of a .safetensors file."""
    try:
        return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(str(error)) from None


def convert_parameter(state: StateDict, keys: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
    """Joins the entries `keys` along their outputs, and returns them in Flax's layout."""
    missing = [key for key in keys if key not in state]
    if missing:
        raise UserError(f"it has no {missing[0]}")
    parts = [state[key].astype(np.float32, copy=False) for key in keys]
    value = np.concatenate(parts) if len(parts) > 1 else parts[0]
    if value.shape[2:] == (1, 1) and len(shape) == 2:  # a 1×1 convolution as a dense layer
        value = value[..., 0, 0]
    if value.ndim == 4:
        value = value.transpose(2, 3, 1, 0)
    elif value.ndim == 2:
        value = value.T
    if value.shape != shape:
        raise UserError(
            f"its {keys[0]} has shape {state[keys[0]].shape}, which does not convert to {shape}"
        )
    return value
