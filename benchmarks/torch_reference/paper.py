"""The paper's model in PyTorch, with the released model's layers and names.

It encodes the scene once per image and batches every relation, which the released code does not.
"""

import itertools
from collections import OrderedDict

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.torch_reference.head import (
    Arrays,
    ReferenceModel,
    normalize_pixels,
    to_channels_first,
)

_WIDTH, _PATCH_SIZE = 1024, 224


class PaperReferenceModel(ReferenceModel):
    def __init__(self, heads: int = 4, depth: int = 1) -> None:
        super().__init__(_WIDTH, 128, heads, depth)
        self.imgNet, self.faceNet, self.faceConNet = _build_trunk(), _build_trunk(), _build_trunk()
        self.ROIConv = _build_conv_pool_stack([(4352, 1024, 3, 3, 2), (1024, 256, 3, 3, 1)])
        self.ROIFc = nn.Linear(256, _WIDTH)
        self.imgConv = _build_conv_pool_stack([(2048, 256, 3, 7, 1)])
        self.imgFc = nn.Linear(256, _WIDTH)
        widths = [1, 10, 32, 64, 128, 256]
        self.CoorConv = _build_conv_pool_stack(
            [(a, b, 5, 2, 2) for a, b in itertools.pairwise(widths)]
        )

    def encode(self, images: Arrays, people: Arrays) -> tuple[Tensor, Tensor]:
        cells = people["cells"].flatten(0, 1)
        grid = torch.arange(_PATCH_SIZE, device=cells.device)
        x_mask, y_mask = ((cells[:, :2, None] <= grid) & (grid < cells[:, 2:, None])).unbind(1)
        heat_maps = (y_mask[:, None, :, None] & x_mask[:, None, None]).float()
        patches = (images["scene"], people["interior"], people["exterior"])
        return self.encode_patches(
            *(to_channels_first(normalize_pixels(x)) for x in patches), heat_maps
        )

    def encode_patches(self, *patches: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the normalized scenes, then the people's interiors, exteriors and heat maps."""
        scene, interior, exterior, heat_maps = patches
        events = self.imgFc(self.imgConv(self.imgNet(scene)).flatten(1))
        feature_maps = [self.faceNet(interior), self.faceConNet(exterior), self.CoorConv(heat_maps)]
        people = self.ROIFc(self.ROIConv(torch.cat(feature_maps, 1)).flatten(1))
        return people.view(len(scene), -1, _WIDTH), events


def _build_trunk() -> nn.Sequential:
    return nn.Sequential(*list(torchvision.models.resnet50().children())[:-2])


def _build_conv_pool_stack(stages: list[tuple[int, int, int, int, int]]) -> nn.Sequential:
    """Each stage is (channels in, channels out, kernel, pool size, pool stride); no activations."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (in_channels, out_channels, kernel, pool, stride) in enumerate(stages, 1):
        layers[f"conv_{number}"] = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2)
        layers[f"pool_{number}"] = nn.MaxPool2d(pool, stride)
    return nn.Sequential(layers)
