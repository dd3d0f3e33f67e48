"""Streams images through a feature extractor, in fixed-size chunks of people, one per device."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from data_pipelines import packing
from data_pipelines.errors import UserError
from data_pipelines.inputs import ChunkShape, Inputs, Slots
from data_pipelines.utils.prefetch import map_batches
from data_pipelines.utils.streams import iter_batches
from point_jax.runtime import parallel
from point_jax.runtime.forking import check_not_forked

Metadata = TypeVar("Metadata")


@dataclasses.dataclass
class EncodedImage(Generic[Metadata]):
    """Accumulates an image's features. `metadata` is any value that the caller attaches to it."""

    metadata: Metadata
    person_count: int
    people: Float[np.ndarray, "people width"] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 0))
    )
    event: Float[np.ndarray, " width"] = dataclasses.field(init=False)
    faces: Float[np.ndarray, "people 4"] | None = None  # as fractions of the people's boxes


_Chunk = packing.Chunk[EncodedImage[Any]]


def encode_images(
    images: Iterable[tuple[Metadata, Inputs | None] | UserError],
    encode: Callable[[Slots], Any],
    shapes: Sequence[ChunkShape],
) -> Iterator[list[EncodedImage[Metadata] | UserError]]:
    """Yields the encoded images in order, in groups. An image without people has None as inputs."""
    check_not_forked()
    pending: collections.deque[EncodedImage[Metadata] | UserError] = collections.deque()

    def enqueue_images() -> Iterator[tuple[Any, Inputs | None]]:
        for image in images:
            if isinstance(image, UserError):
                inputs = None
                pending.append(image)
            else:
                metadata, inputs = image
                pending.append(EncodedImage(metadata, inputs.person_count if inputs else 0))
            yield pending[-1], inputs

    def is_complete(image: EncodedImage[Metadata] | UserError) -> bool:
        return isinstance(image, UserError) or len(image.people) == image.person_count

    chunks = packing.pack_chunks(enqueue_images(), shapes[-1])
    groups = iter_batches(chunks, parallel.get_local_device_count())

    def dispatch_group(group: list[_Chunk]) -> tuple[list[_Chunk], Any]:
        """Sends a chunk to each device."""
        group = [chunk for chunk in group if chunk]
        if not group:
            return group, None
        return group, encode(packing.to_slots(group, shapes, parallel.get_local_device_count()))

    for group, features in map_batches(dispatch_group, groups):
        if group:
            _store_features(group, *jax.device_get(features))
        finished = []
        while pending and is_complete(pending[0]):
            finished.append(pending.popleft())
        yield finished
    yield list(pending)


def _store_features(
    chunks: Sequence[_Chunk],
    people: Float[np.ndarray, "devices slots width"],
    events: Float[np.ndarray, "devices images scene"],
    faces: Float[np.ndarray, "devices slots 4"] | None = None,
) -> None:
    for device, chunk in enumerate(chunks):
        offset = 0
        for index, person_slice in enumerate(chunk):
            start, offset = offset, offset + person_slice.stop - person_slice.start
            rows, image = people[device, start:offset], person_slice.key
            image.people = np.concatenate([image.people, rows]) if person_slice.start else rows
            image.event = events[device, index]
            if faces is not None:
                rows = faces[device, start:offset]
                image.faces = rows if image.faces is None else np.concatenate([image.faces, rows])
