"""The model of configs/dino.py and of the shipped rankers, in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_reference.head import Arrays, ReferenceModel, normalize_pixels

_WIDTH = 64
_CHANNELS, _HEAD_COUNT, _BLOCK_COUNT, _PRETRAINED_GRID_SIZE = 384, 6, 12, 37
_EPSILON = 1e-6


class TokensReferenceModel(ReferenceModel):
    """Requires all images to have the same patch grid, so that it needs no masks."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__(_WIDTH, 32)
        self.rows, self.columns = rows, columns
        self.token_trunk = _Dinov2()
        self.measures_dense = nn.Linear(12 + 3 * _HEAD_COUNT + 6, _WIDTH, bias=False)
        self.looks_dense = nn.Linear(6 * _CHANNELS, _WIDTH, bias=False)
        self.event_dense = nn.Linear(_CHANNELS, _WIDTH)

    def encode(self, images: Arrays, people: Arrays) -> tuple[Tensor, Tensor]:
        patch_count = self.rows * self.columns
        patches = normalize_pixels(images["patches"][:, :patch_count])
        last_tokens, earlier_tokens, attention = self.token_trunk(patches, self.rows, self.columns)
        with torch.autocast(last_tokens.device.type, enabled=False):
            last_tokens, earlier_tokens = (
                _standardize_tokens(x.float()) for x in (last_tokens, earlier_tokens)
            )
            class_token = last_tokens[:, :1]
            region_weights = self._compute_region_weights(people["regions"])
            appearance = torch.einsum(
                "bprc,bcw->bprw",
                region_weights,
                torch.cat([last_tokens, earlier_tokens], -1)[:, 1:],
            )
            attended = region_weights[:, :, 0] @ (patch_count * attention[..., 1:].float()).mT
            measures = [people["geometry"], torch.log(attended + 1e-3)]
            for region in appearance[..., :_CHANNELS].unbind(2):
                unit = functional.normalize(region, dim=-1)
                for other in (class_token, unit.mean(1, keepdim=True)):
                    measures.append(12 * functional.cosine_similarity(unit, other, -1)[..., None])
            person = self.measures_dense(_subtract_mean(torch.cat(measures, -1)))
            person = person + self.looks_dense(_subtract_mean(0.15 * appearance.flatten(2)))
            return 10 * person, self.event_dense(0.1 * class_token[:, 0])

    def _compute_region_weights(self, regions: Tensor) -> Tensor:
        cell = torch.arange(self.rows * self.columns, device=regions.device)
        corners = torch.stack([cell % self.columns, cell // self.columns] * 2, -1)
        inside = (regions[..., None, :] - corners).clamp(0, 1)
        areas = (inside[..., 2:] - inside[..., :2]).prod(-1)
        return areas / areas.sum(-1, keepdim=True)


class _Dinov2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_kernel = nn.Parameter(torch.empty(_CHANNELS, 3, 14, 14))
        self.patch_bias = nn.Parameter(torch.empty(_CHANNELS))
        self.class_token = nn.Parameter(torch.empty(1, 1, _CHANNELS))
        self.positions = nn.Parameter(torch.empty(1, 1 + _PRETRAINED_GRID_SIZE**2, _CHANNELS))
        for block in range(_BLOCK_COUNT):
            self.add_module(f"block{block}", _Block())
        self.norm = nn.LayerNorm(_CHANNELS, _EPSILON)

    def forward(self, patches: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens of blocks 12 and 9, and the class token's attention after block 9."""
        kernel = self.patch_kernel.permute(0, 2, 3, 1).flatten(1)
        x = functional.linear(patches.flatten(2), kernel, self.patch_bias)
        pretrained_positions = self.positions[:, 1:].mT.unflatten(
            2, (_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE)
        )
        x = (
            x
            + functional.interpolate(pretrained_positions, (rows, columns), mode="bicubic")
            .flatten(2)
            .mT
        )
        class_token = self.class_token + self.positions[:, :1]
        x = torch.cat([class_token.expand(len(x), -1, -1), x], 1)
        outputs, attention = [], []
        for block in range(_BLOCK_COUNT):
            x, weights = self.get_submodule(f"block{block}")(x)
            outputs.append(x)
            attention.append(weights)
        return self.norm(x), outputs[-4], torch.cat(attention[-3:], 1)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(_CHANNELS, _EPSILON) for _ in range(2))
        self.gain1, self.gain2 = (nn.Parameter(torch.empty(_CHANNELS)) for _ in range(2))
        projections = (nn.Linear(_CHANNELS, _CHANNELS) for _ in range(4))
        self.query, self.key, self.value, self.output = projections
        self.expand = nn.Linear(_CHANNELS, 4 * _CHANNELS)
        self.contract = nn.Linear(4 * _CHANNELS, _CHANNELS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.norm1(x)
        query, key, value = (
            layer(y).unflatten(-1, (_HEAD_COUNT, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = x + self.gain1 * self.output(attended.transpose(1, 2).flatten(2))
        x = x + self.gain2 * self.contract(functional.gelu(self.expand(self.norm2(x))))
        class_logits = (query[:, :, :1] * key).sum(-1) / key.shape[-1] ** 0.5
        return x, class_logits.softmax(-1)


def _standardize_tokens(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=_EPSILON)


def _subtract_mean(people: Tensor) -> Tensor:
    return people - people.mean(1, keepdim=True)
