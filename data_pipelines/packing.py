"""Packs inputs of varying size into a few fixed shapes, so that JAX compiles few programs."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from data_pipelines.inputs import ChunkShape, Inputs, Slots, stack_padded, stack_padded_by_name
from data_pipelines.utils.streams import iter_batches

_EMPTY_IMAGES_PER_CHUNK = 32

Key = TypeVar("Key")
Item = TypeVar("Item")
Shape = TypeVar("Shape", bound=Hashable)
Result = TypeVar("Result")


class PersonSlice(NamedTuple, Generic[Key]):
    """The people `start:stop` of one image. `key` is any value that identifies it to the caller."""

    key: Key
    inputs: Inputs
    start: int
    stop: int


Chunk = list[PersonSlice[Key]]


def pack_chunks(
    images: Iterable[tuple[Key, Inputs | None]], shape: ChunkShape
) -> Iterator[Chunk[Key]]:
    """Fills chunks of up to `shape` in order, splitting an image's people where a chunk ends.

    An image without people has None as inputs, and takes no slot. After a number of those the chunk
    is yielded, even if it is empty, which bounds the latency of their results.
    """
    chunk: Chunk[Key] = []
    free_slots, empty_count = shape.people, 0
    for key, inputs in images:
        if inputs is None:
            empty_count += 1
            if empty_count % _EMPTY_IMAGES_PER_CHUNK == 0:
                yield chunk
                chunk, free_slots = [], shape.people
            continue
        start, count = 0, inputs.person_count
        while start < count:
            stop = min(count, start + free_slots)
            chunk.append(PersonSlice(key, inputs, start, stop))
            free_slots -= stop - start
            start = stop
            if not free_slots or len(chunk) == shape.images:
                yield chunk
                chunk, free_slots = [], shape.people
    if chunk:
        yield chunk


def to_slots(
    chunks: Sequence[Chunk[Key]], shapes: Sequence[ChunkShape], device_count: int
) -> Slots:
    """Stacks up to one chunk for each device, padded to the first of `shapes` that fits them."""
    counts = [[part.stop - part.start for part in chunk] for chunk in chunks]
    person_count = max(sum(chunk_counts) for chunk_counts in counts)
    image_count = max(len(chunk) for chunk in chunks)
    image_slots, person_slots = next(
        shape for shape in shapes if shape.images >= image_count and shape.people >= person_count
    )
    people = [_concatenate_people(chunk) for chunk in chunks]
    image_masks = [np.ones(len(chunk), bool) for chunk in chunks]
    person_masks = [np.ones(sum(chunk_counts), bool) for chunk_counts in counts]
    image_indices = [np.arange(len(row), dtype=np.int32).repeat(row) for row in counts]
    return Slots(
        images={
            name: _stack_images(chunks, name, device_count, image_slots)
            for name in chunks[0][0].inputs.image
        },
        people=stack_padded_by_name(people, device_count, person_slots),
        image_mask=stack_padded(image_masks, device_count, image_slots),
        person_mask=stack_padded(person_masks, device_count, person_slots),
        image_index=stack_padded(image_indices, device_count, person_slots),
    )


def dispatch_by_shape(
    items: Sequence[Item],
    get_shape: Callable[[Item], Shape | None],
    get_batch_size: Callable[[Shape], int],
    dispatch: Callable[[Shape, list[Any]], Result],
) -> dict[int, tuple[Result, int]]:
    """Groups items by shape, and dispatches each group in batches.

    Args:
        items: The items, in any order.
        get_shape: Returns an item's padded shape, or None to skip the item.
        get_batch_size: Returns the largest batch size for a shape.
        dispatch: Starts the computation on a batch of items of one shape.

    Returns:
        By item index, the result of the item's batch and its row in that batch.
    """
    groups = collections.defaultdict(list)
    for index, item in enumerate(items):
        if (shape := get_shape(item)) is not None:
            groups[shape].append(index)
    results: dict[int, tuple[Result, int]] = {}
    for shape, indices in groups.items():
        for batch in iter_batches(indices, get_batch_size(shape)):
            result = dispatch(shape, [items[index] for index in batch])
            results |= {index: (result, row) for row, index in enumerate(batch)}
    return results


def _stack_images(chunks: Sequence[Chunk[Key]], name: str, *leading_shape: int) -> np.ndarray:
    """Copies each image's array `name` once, to its device and slot of a zero-padded array."""
    first = chunks[0][0].inputs.image[name]
    stacked = np.zeros((*leading_shape, *first.shape), first.dtype)
    for device, chunk in enumerate(chunks):
        for slot, person_slice in enumerate(chunk):
            stacked[device, slot] = person_slice.inputs.image[name]
    return stacked


def _concatenate_people(chunk: Chunk[Key]) -> dict[str, np.ndarray]:
    return {
        name: np.concatenate([part.inputs.people[name][part.start : part.stop] for part in chunk])
        for name in chunk[0].inputs.people
    }
