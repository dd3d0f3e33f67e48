"""Converts the authors' PyTorch checkpoint to a model directory, without running code from it."""

import pickle
import re
import warnings
from pathlib import Path

import jax
import numpy as np

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import UserError
from point_jax.config import ModelSettings, default_config, overridden, validate_config
from point_jax.models.build import build_model, get_abstract_variables
from point_jax.models.trunks.weights import StateDict
from point_jax.rankers.point_settings import build_stored_settings
from point_jax.store.model import ModelInfo, check_is_new, write_model
from point_jax.store.torch_keys import convert_state_dict


def convert_checkpoint(file: Path, box_kind: BoxKind, directory: Path) -> ModelSettings:
    """Writes the checkpoint as a model, with the released code's preprocessing and in float32.

    Returns:
        The architecture that was inferred from the file.
    """
    check_is_new(directory)
    state = _read_checkpoint(file)
    try:
        relation_settings = _infer_relation_settings(state)
        model_settings = {"preprocessing": "released", "dtype": "float32", **relation_settings}
        config = overridden(default_config(), {"model": model_settings})
        validate_config(config)
        architecture = ModelSettings(**config.model)
        shapes = get_abstract_variables(build_model(architecture))
        variables = convert_state_dict(state, shapes, architecture.submodules)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(variables)):
            raise UserError("some of its weights are not finite")
    except (UserError, ValueError, IndexError, ZeroDivisionError) as error:
        raise UserError(
            f"{file} is not a checkpoint of the authors' POINT: {str(error).rstrip('.')}. "
            "Give one such as MS_h4_N2.pkl."
        ) from None
    del state
    write_model(directory, ModelInfo("point", box_kind, build_stored_settings(config)), variables)
    return architecture


def _infer_relation_settings(state: StateDict) -> dict[str, int]:
    """Infers r from a submodule's width, and N_r from the number of submodules."""
    pattern = r"(module\.)?linear_q\.\d+\.weight"
    queries = [value for key, value in state.items() if re.fullmatch(pattern, key)]
    if not queries:
        raise UserError("it has no linear_q.0.weight")
    submodules = queries[0].shape[1] // queries[0].shape[0]
    return {"submodules": submodules, "modules": len(queries) // submodules}


def _read_checkpoint(file: Path) -> StateDict:
    try:
        import torch
    except ImportError:
        raise UserError(
            'Converting needs PyTorch: pip install "point_jax[convert]" (in a '
            'checkout, ".[convert]").'
        ) from None
    if not file.is_file():
        raise UserError(f"{file} does not exist; check the path.")
    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            state = torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many types for corrupt files
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{file} holds code, not only weights, so it was not opened. If you trust it, "
                "save its model.state_dict() and convert that."
            ) from None
        raise UserError(
            f"{file} is truncated, or is not a PyTorch file; download it again."
        ) from None
    try:
        state = state.get("state_dict", state)
        return {str(key): value.detach().float().numpy() for key, value in state.items()}
    except (AttributeError, TypeError, RuntimeError):
        raise UserError(f"{file} is not a state dict; give one such as MS_h4_N2.pkl.") from None
