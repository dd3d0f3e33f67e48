"""POINT's relation modules and classifier in PyTorch, under the released model's names."""

import abc

import torch
from torch import Tensor, nn

Arrays = dict[str, Tensor]

_IMAGENET_MEAN = (123.675, 116.28, 103.53)
_IMAGENET_STD = (58.395, 57.12, 57.375)


class ReferenceModel(nn.Module, abc.ABC):
    """The base of the reference models. Subclasses implement `encode`. Padding is unsupported."""

    def __init__(self, width: int, classifier_width: int, heads: int = 4, depth: int = 1) -> None:
        super().__init__()
        self.heads, self.depth = heads, depth

        def make_head_layers(input_width: int, output_width: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Linear(input_width, output_width) for _ in range(heads * depth))

        head_dim = width // heads
        self.linear_global = make_head_layers(width, 1)
        self.linear_q = make_head_layers(width, head_dim)
        self.linear_k = make_head_layers(width, head_dim)
        self.linear_a = make_head_layers(head_dim, 1)
        self.linear_v = make_head_layers(width, head_dim)
        self.subspace = nn.Linear(width, classifier_width)
        self.feat_bn = nn.BatchNorm1d(classifier_width)
        self.classifier = nn.Linear(classifier_width, 2)

    def forward(self, images: Arrays, people: Arrays) -> Tensor:
        """Takes the arrays of a `Batch`. Returns logits of shape [images, people, 2]."""
        features, events = self.encode(images, people)
        # The JAX model uses float32 here too.
        with torch.autocast(features.device.type, enabled=False):
            return self.classify(features.float(), events.float())

    @abc.abstractmethod
    def encode(self, images: Arrays, people: Arrays) -> tuple[Tensor, Tensor]:
        """Returns the features of the people, [images, people, width], and of the events."""

    def classify(self, people: Tensor, events: Tensor) -> Tensor:
        for offset in range(0, self.heads * self.depth, self.heads):
            related = [
                self._compute_relation(people, events, offset + head) for head in range(self.heads)
            ]
            people = people + torch.cat(related, -1)
        logits = self.classifier(self.feat_bn(self.subspace(people.flatten(0, 1))))
        return logits.unflatten(0, people.shape[:2])

    def _compute_relation(self, people: Tensor, events: Tensor, k: int) -> Tensor:
        """Eq. 3-7 for submodule k. Axes: b image, j sender, i receiver."""
        pairs = self.linear_k[k](people)[:, :, None] + self.linear_q[k](people)[:, None]
        interaction = self.linear_a[k](pairs).squeeze(-1).relu()
        prior = self.linear_global[k](people + events[:, None]).relu()
        relation = (interaction * prior).softmax(dim=2)
        return torch.einsum("bji,bjd->bid", relation, self.linear_v[k](people))


def normalize_pixels(pixels: Tensor) -> Tensor:
    mean, std = (torch.tensor(x, device=pixels.device) for x in (_IMAGENET_MEAN, _IMAGENET_STD))
    return (pixels - mean) / std


def to_channels_first(x: Tensor) -> Tensor:
    """Permutes [..., height, width, channels] to NCHW, and keeps the channels-last layout."""
    return x.flatten(0, -4).permute(0, 3, 1, 2)
