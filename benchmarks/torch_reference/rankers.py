"""Runs the PyTorch reference models inside point_jax's decoding and resizing pipeline."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.torch_reference.head import normalize_pixels, to_channels_first
from data_pipelines import images
from data_pipelines.boxes import Boxes
from data_pipelines.errors import UserError
from data_pipelines.inputs import Inputs, Transform, stack_padded_by_name
from data_pipelines.records import Record
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.streams import raise_first_error
from point_jax.detectors import detr
from point_jax.models.detr import PERSON_CLASS
from point_jax.probabilities import compute_confidence_penalties
from point_jax.rankers.base import Ranker
from point_jax.rankers.point_settings import parse_architecture
from point_jax.results import Ranking
from point_jax.store.model import ModelInfo

Network = Callable[..., Tensor]  # takes NumPy arrays, and runs in the worker's mode


class ReferenceRanker(Ranker):
    """Ranks images that all have the same shape and number of people."""

    def __init__(
        self, network: Network, transform: Transform, info: ModelInfo, batch_size: int
    ) -> None:
        self._network, self._transform, self._batch_size = network, transform, batch_size
        self.box_kind = info.box_kind
        self._confidence_weight = parse_architecture(info.settings).confidence_weight

    def scale_needed(self, boxes: Boxes, width: int, height: int) -> float:
        return self._transform.scale_needed(boxes, width, height)

    def rank_each(self, records: Iterable[Record | UserError]) -> Iterator[Ranking | UserError]:
        prepared = raise_first_error(map_in_threads(self._prepare_inputs, records))
        while batch := list(itertools.islice(prepared, self._batch_size)):
            boxes, penalties, inputs = zip(*batch, strict=True)
            stacks = (stack_padded_by_name(rows, len(rows)) for rows in zip(*inputs, strict=True))
            log_odds = self._network(*stacks).diff()[..., 0].cpu()
            penalized = log_odds - torch.as_tensor(np.stack(penalties), dtype=log_odds.dtype)
            for image_boxes, logits in zip(boxes, penalized, strict=True):
                yield Ranking(image_boxes, logits.softmax(0).numpy(), logits.numpy())

    def _prepare_inputs(self, record: Record) -> tuple[Boxes, np.ndarray, Inputs]:
        loaded = images.load_image(record, self.scale_needed)
        penalties = compute_confidence_penalties(record.get_numeric_field("confidence"))
        return (
            loaded.full_boxes,
            self._confidence_weight * penalties,
            self._transform(loaded.pixels, loaded.boxes),
        )


class ReferenceDetr(nn.Module):
    """The transformers library's DETR, from frames to each query's box and confidence."""

    def __init__(self) -> None:
        super().__init__()
        name, _, revision = detr.WEIGHTS.partition("@")
        self.detr = transformers.DetrForObjectDetection.from_pretrained(name, revision=revision)

    def forward(self, frames: Tensor) -> Tensor:
        outputs = self.detr(to_channels_first(normalize_pixels(frames)))
        confidence = outputs.logits.float().softmax(-1)[..., PERSON_CLASS, None]
        return torch.cat([outputs.pred_boxes.float(), confidence], -1)


class ReferenceDetector(detr.FastDetr):
    # PyTorch keeps its CUDA graphs in thread-local storage, so the calls stay in one thread.
    _map_batches = staticmethod(map)  # type: ignore[assignment]

    def __init__(self, network: Network, batch_size: int) -> None:
        self._torch_network = network
        super().__init__()
        self._window_size, self._batch_sizes = batch_size, [batch_size]

    def _bind_network(self, file: Path) -> Callable[[np.ndarray], Any]:
        return lambda frames: self._torch_network(frames).cpu().numpy()
