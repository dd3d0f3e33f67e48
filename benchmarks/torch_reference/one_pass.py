"""The model of configs/fast.py in PyTorch."""

from collections import OrderedDict
from typing import Self

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.torch_reference.head import (
    Arrays,
    ReferenceModel,
    normalize_pixels,
    to_channels_first,
)

_WIDTH, _CHANNELS, _STRIDE = 128, 256, 16


class OnePassReferenceModel(ReferenceModel):
    def __init__(self) -> None:
        super().__init__(_WIDTH, 64)
        up_to_stage_3 = list(torchvision.models.resnet18().named_children())[:7]
        self.frame_trunk = nn.Sequential(OrderedDict(up_to_stage_3))
        self.frame_trunk[:-1].requires_grad_(False)
        self.dropout = nn.Dropout(0.8)
        self.person_dense = nn.Linear(10 * _CHANNELS, _WIDTH)
        self.geometry_hidden = nn.Linear(12, 64)
        self.geometry_dense = nn.Linear(64, _WIDTH)
        self.event_dense = nn.Linear(_CHANNELS, _WIDTH)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frame_trunk.eval()  # its batch norms keep their stored statistics
        return self

    def encode(self, images: Arrays, people: Arrays) -> tuple[Tensor, Tensor]:
        feature_maps = self.frame_trunk(
            to_channels_first(normalize_pixels(images["frame"]))
        ).float()
        interior = _pool_regions(feature_maps, people["interior"], bins=3, samples=2)
        exterior = _pool_regions(feature_maps, people["exterior"], bins=1, samples=6)
        appearance = self.dropout(torch.cat([interior, exterior], -1))
        geometry = self.geometry_dense(self.geometry_hidden(people["geometry"]).relu())
        scene = _pool_regions(feature_maps, images["photo"][:, None], bins=1, samples=24)[:, 0]
        return self.person_dense(appearance) + 3 * geometry, self.event_dense(scene)


def _pool_regions(feature_maps: Tensor, boxes: Tensor, bins: int, samples: int) -> Tensor:
    cells = torchvision.ops.roi_align(
        feature_maps, list(boxes), bins, 1 / _STRIDE, samples, aligned=True
    )
    return cells.permute(0, 2, 3, 1).reshape(*boxes.shape[:2], -1)
