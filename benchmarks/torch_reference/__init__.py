"""PyTorch reference implementations, which compute the same scores from the same weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flax.traverse_util import flatten_dict

from benchmarks.torch_reference.head import ReferenceModel
from benchmarks.torch_reference.one_pass import OnePassReferenceModel
from benchmarks.torch_reference.paper import PaperReferenceModel
from benchmarks.torch_reference.tokens import TokensReferenceModel
from point_jax.models.point import FACE_LOCATOR_PATH
from point_jax.models.trunks.resnet import ResNet
from point_jax.models.trunks.weights import TORCH_NAMES, KeyPath
from point_jax.store.torch_keys import get_state_dict_keys


def build_reference_model(
    features: str, variables: Mapping[str, Any], image: Mapping[str, Any]
) -> ReferenceModel:
    """Returns the reference model with `variables` loaded. `image` is one image's inputs."""
    if features == "tokens":
        model: ReferenceModel = TokensReferenceModel(*image["grid"].tolist())
    else:
        model = {"patches": PaperReferenceModel, "one_pass": OnePassReferenceModel}[features]()
    state_dict: dict[str, torch.Tensor] = {}
    for (_, *path), array in flatten_dict(variables).items():
        if tuple(path[:2]) == FACE_LOCATOR_PATH:  # it affects no score, and only JAX runs it
            continue
        keys = _get_state_dict_keys(tuple(path), features, model.heads)
        value = torch.tensor(np.asarray(array))
        if value.ndim == 4:
            value = value.permute(3, 2, 0, 1)
        elif path[-1] == "kernel":
            value = value.T
        state_dict |= dict(zip(keys, value.chunk(len(keys)), strict=True))
    model.load_state_dict(state_dict)
    return model.eval()


def _get_state_dict_keys(path: KeyPath, features: str, head_count: int) -> list[str]:
    if features == "patches" or path[0] != "features":
        return get_state_dict_keys(path, head_count)
    if path[1] == "frame_trunk":
        return [f"frame_trunk.{ResNet().weight_key(path[2:])}"]
    return [".".join(TORCH_NAMES.get(name, name) for name in path[1:])]
