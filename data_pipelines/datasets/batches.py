"""Training batches, each a pure function of the seed and the step."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from absl import flags
from jaxtyping import Bool, Int

from data_pipelines import images
from data_pipelines.datasets import feature_cache
from data_pipelines.datasets.dataset import Split
from data_pipelines.inputs import Batch, Inputs, Transform, stack_padded, stack_padded_by_name

if TYPE_CHECKING:
    import grain

_Example = tuple[Inputs, Bool[np.ndarray, " people"]]
# Each image's feature cache file and labels, by its index in the split.
CachedFeatures = Mapping[int, tuple[Path, Bool[np.ndarray, " people"]]]


class ShardOptions(NamedTuple):
    """The shard of each global batch that one process loads.

    Attributes:
        device_count: The number of devices of each process.
        process_index: The index of this process.
        process_count: The number of processes.
    """

    device_count: int = 1
    process_index: int = 0
    process_count: int = 1


def build_training_batches(
    split: Split,
    transform: Transform,
    *,
    batch_size: int,
    person_count: int,
    seed: int,
    shard: ShardOptions = ShardOptions(),  # noqa: B008
    cached_features: CachedFeatures | None = None,
) -> grain.MapDataset[Batch]:
    """Returns an infinite dataset whose element `step` is that step's batch.

    Args:
        split: The images. Each epoch visits every image that has an important person once.
        transform: Computes each image's inputs.
        batch_size: The number of images in the global batch, which is padded with masked images to
            a multiple of the global device count.
        person_count: The number of people to sample from each image, or 0 for all.
        seed: The seed of the order, the sampling and the augmentation.
        shard: The shard of each batch to load. Other images are not read.
        cached_features: The outputs of a frozen extractor, which are loaded instead of images.
    """
    import grain  # late, as it imports JAX

    if cached_features:
        make_example = functools.partial(_load_cached_example, cached_features, person_count)
    else:
        make_example = functools.partial(_load_example, split, transform, person_count)
    examples: Any = (
        grain.MapDataset.source(split.labelled_indices)
        .seed(seed)
        .shuffle()
        .repeat()
        .random_map(make_example)
    )
    per_device = math.ceil(batch_size / (shard.device_count * shard.process_count))
    row_count = shard.device_count * per_device
    start = shard.process_index * row_count
    rows = range(start, min(start + row_count, batch_size))
    slot_count = person_count or split.max_person_count
    collate = functools.partial(_collate_examples, row_count, slot_count)
    if not rows:  # this process has only padding, whose shapes come from any example
        template = collate([examples[0]])
        return grain.MapDataset.source(
            [template._replace(mask=np.zeros_like(template.mask))]
        ).repeat()
    steps = grain.MapDataset.range(sys.maxsize // batch_size)
    return steps.map(lambda step: collate([examples[step * batch_size + row] for row in rows]))


@contextlib.contextmanager
def prefetch_batches(
    batches: grain.MapDataset[Batch], worker_count: int, transfer: Callable[[Batch], Batch]
) -> Iterator[Iterator[Batch]]:
    """Loads `batches` in the background and in order, and applies `transfer` to each in a thread.

    They are loaded in `worker_count` processes or, if that is 0, in threads.
    """
    import grain

    if not flags.FLAGS.is_parsed():  # Grain reads flags, even if no command has parsed any
        flags.FLAGS.mark_as_parsed()
    thread_count = 1 if worker_count else 4
    dataset = batches.to_iter_dataset(
        grain.ReadOptions(thread_count, prefetch_buffer_size=thread_count)
    )
    if worker_count:
        dataset = dataset.mp_prefetch(
            grain.MultiprocessingOptions(worker_count), _initialize_worker
        )
        dataset = dataset.map(_copy_batch)
    prefetched = grain.experimental.ThreadPrefetchIterDataset(
        dataset.map(transfer), prefetch_buffer_size=2
    )
    with _block_signals() if worker_count else contextlib.nullcontext():
        iterator = prefetched.__iter__()
        iterator.start_prefetch()
    try:
        yield iterator
    finally:
        iterator.close()
        if worker_count:
            gc.collect()  # reference cycles hold the last batches, and would leak shared memory


def _copy_batch(batch: Batch) -> Batch:
    """Copies a batch out of a worker's shared memory, as the caller may retain it until exit."""
    return Batch(
        images={name: np.array(array) for name, array in batch.images.items()},
        people={name: np.array(array) for name, array in batch.people.items()},
        mask=np.array(batch.mask),
        labels=np.array(batch.labels),
    )


@contextlib.contextmanager
def _block_signals() -> Iterator[None]:
    """Blocks SIGINT and SIGTERM for the threads and worker processes that start inside it.

    A signal to the entire job then leaves the workers running while the parent saves a checkpoint.
    """
    resource_tracker.ensure_running()  # starting it later would unblock the signals
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(worker_index: int, worker_count: int) -> None:
    """Makes a worker single-threaded, and makes it exit when its parent does."""
    cv2.setNumThreads(0)  # the workers already occupy the cores

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def sample_people(
    labels: Bool[np.ndarray, " people"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " chosen"]:
    """Samples the indices of one important person and of up to `count - 1` unimportant ones."""
    others = rng.permutation(np.flatnonzero(~labels))[: count - 1]
    return np.append(rng.choice(np.flatnonzero(labels)), others)


def _load_example(
    split: Split, transform: Transform, person_count: int, index: int, rng: np.random.Generator
) -> _Example:
    record = split[index]
    labels = record.is_important
    indices = sample_people(labels, person_count, rng) if person_count else np.arange(len(labels))
    # A person's inputs may depend on the others, so the transform gets all boxes, as in ranking.
    sees_group = getattr(transform, "sees_group", True)
    loaded = images.load_image(
        record if sees_group else record.select_people(indices), transform.scale_needed
    )
    image, people = transform(loaded.pixels, loaded.boxes, rng)
    if sees_group:
        people = {name: rows[indices] for name, rows in people.items()}
    return _add_dropout_seeds(Inputs(image, people), rng), labels[indices]


def _load_cached_example(
    cached_features: CachedFeatures, person_count: int, index: int, rng: np.random.Generator
) -> _Example:
    file, labels = cached_features[index]
    indices = sample_people(labels, person_count, rng) if person_count else np.arange(len(labels))
    image, people = feature_cache.read_entry(file)
    people = {name: rows[indices] for name, rows in people.items()}
    return _add_dropout_seeds(Inputs(image, people), rng), labels[indices]


def _add_dropout_seeds(inputs: Inputs, rng: np.random.Generator) -> Inputs:
    """Gives each person a seed for dropout."""
    seeds = rng.integers(2**32, size=inputs.person_count, dtype=np.uint32)
    return Inputs(inputs.image, inputs.people | {"seed": seeds})


def _collate_examples(row_count: int, person_count: int, examples: Sequence[_Example]) -> Batch:
    inputs, labels = zip(*examples, strict=True)
    people = [example.people for example in inputs]
    return Batch(
        images=stack_padded_by_name([example.image for example in inputs], row_count),
        people=stack_padded_by_name(people, row_count, person_count),
        mask=stack_padded([np.ones_like(row) for row in labels], row_count, person_count),
        labels=stack_padded(labels, row_count, person_count),
    )
