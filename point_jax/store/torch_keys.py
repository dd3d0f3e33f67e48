"""Maps the state dict of the authors' PyTorch model to Flax variables."""

from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.errors import UserError
from point_jax.models.trunks.resnet import ResNet
from point_jax.models.trunks.weights import TORCH_NAMES, KeyPath, StateDict, convert_parameter

_LEAVES = TORCH_NAMES | {"bias": "bias"}
# The authors wrap a ResNet's children in a Sequential, which numbers them.
_CHILDREN = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
_TRUNKS = {"interior_trunk": "faceNet", "exterior_trunk": "faceConNet", "scene_trunk": "imgNet"}
_LAYERS = {
    "person_conv1": "ROIConv.conv_1",
    "person_conv2": "ROIConv.conv_2",
    "person_dense": "ROIFc",
    "event_conv": "imgConv.conv_1",
    "event_dense": "imgFc",
    **{f"location_conv{index}": f"CoorConv.conv_{index}" for index in range(1, 6)},
    "hidden": "subspace",
    "norm": "feat_bn",
    "logits": "classifier",
}
_PROJECTIONS = {
    "query": "linear_q",
    "key": "linear_k",
    "value": "linear_v",
    "prior": "linear_global",
}


def convert_state_dict(
    state: StateDict, shapes: Mapping[str, Any], submodule_count: int
) -> dict[str, Any]:
    """Returns variables of `shapes` from the authors' state dict, all of which must be used."""
    state = {key.removeprefix("module."): value for key, value in state.items()}
    unused = {key for key in state if not key.endswith("num_batches_tracked")}
    variables = {}
    for path, expected in flatten_dict(shapes).items():
        keys = get_state_dict_keys(path[1:], submodule_count)
        if path[-1] == "pair_kernel":  # both layouts have a row for each submodule
            variables[path] = convert_parameter(state, keys, expected.shape[::-1]).T
        else:
            variables[path] = convert_parameter(state, keys, expected.shape)
        unused -= set(keys)
    if unused:
        raise UserError(f"its {min(unused)} matches no parameter of the model")
    return unflatten_dict(variables)


def get_state_dict_keys(path: KeyPath, submodule_count: int) -> list[str]:
    """Returns the keys whose arrays, joined along their outputs, are the variable at `path`."""
    module, layer, *rest = path
    if module.startswith("relation_"):
        if layer.startswith("pair_"):
            name, leaf = "linear_a", layer.removeprefix("pair_")
        else:
            name, leaf = _PROJECTIONS[layer], rest[0]
        first = int(module.removeprefix("relation_")) * submodule_count
        return [f"{name}.{first + index}.{_LEAVES[leaf]}" for index in range(submodule_count)]
    if layer in _TRUNKS:
        child, key = ResNet().weight_key(tuple(rest)).split(".", 1)
        return [f"{_TRUNKS[layer]}.{_CHILDREN[child]}.{key}"]
    return [f"{_LAYERS[layer]}.{_LEAVES[rest[0]]}"]
