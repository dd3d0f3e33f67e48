"""The sources of a dataset: the built-in synthetic scenes, or annotated images."""

import abc
import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.boxes import BoxKind, compute_iou, get_box_sizes
from data_pipelines.datasets import builders, cache, packs, synthetic
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import SAME_BOX_IOU, Annotations, Entry
from data_pipelines.formats.box_kinds import guess_box_kind
from data_pipelines.records import PERSON_FIELDS, SPLITS, Record
from data_pipelines.utils import hashing, paths
from data_pipelines.utils.hashing import hash_repr
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import raise_first_error

# A record, the fields that hold its image or point to it, and the digest of the image's file.
_Row = tuple[Record, builders.Example, str]


class Source(abc.ABC):
    """Data that can be prepared as a label set.

    Attributes:
        digest: Identifies the annotations. Runs store it, so it must not change.
        key: Names the label set. It covers everything that the prepared records depend on.
        box_kind: The kind of the boxes, if the format specifies it.
    """

    box_kind: BoxKind | None
    synthetic = False
    as_stored = False

    def __init__(self, digest: str, file_state: object) -> None:
        """`file_state` is any value that changes whenever an image does."""
        self.digest = digest
        self.key = hash_repr((cache.VERSION, digest, file_state))

    @abc.abstractmethod
    def prepare_label_set(self, label_set: cache.LabelSet) -> None:
        """Writes `label_set`, and any packs that it needs. Requires the write lock."""

    def count_excluded(self, retained_count: int) -> collections.Counter[str]:
        """Counts the source's boxes and images that the prepared records lack, by description."""
        return collections.Counter()


class SyntheticSource(Source):
    """The built-in synthetic scenes. They have no files, so their records embed the images."""

    box_kind = "body"
    synthetic = True

    def __init__(self) -> None:
        super().__init__(synthetic.DIGEST, Path(synthetic.__file__).read_bytes())

    def prepare_label_set(self, label_set: cache.LabelSet) -> None:
        existing = packs.PackIndex(label_set.root, requested={})
        cache.evict_stale_entries(
            label_set, "scenes", required_packs=(), stale_packs=existing.stale_packs
        )
        label_set.write_dependencies(cache.Dependencies("scenes", ()))
        splits = {split: self._iter_rows(split) for split in synthetic.SPLIT_SIZES}
        _write_label_set(label_set, builders.IMAGE_FEATURES, splits, synthetic.SPLIT_SIZES)

    def _iter_rows(self, split: str) -> Iterator[_Row]:
        indices = range(synthetic.SPLIT_SIZES[split])
        scenes = map_in_threads(lambda index: synthetic.generate_scene(split, index), indices)
        for record in raise_first_error(scenes):
            assert isinstance(record.image, bytes)
            yield record, {"image": record.image}, hashing.hash_bytes(record.image)


class AnnotatedImageSource(Source):
    """Annotated images of any format, whose splits have been assigned."""

    def __init__(self, annotations: Annotations) -> None:
        self._annotations = annotations
        self._entries = _sort_by_split(annotations.entries)
        self._records: dict[int, Record] = {}
        self.box_kind = annotations.box_kind
        self.as_stored = any(entry.as_stored for entry in self._entries)
        digest = compute_digest(self._entries)
        self._identities = _get_file_identities(self._entries)
        super().__init__(digest, [tuple(identity) for identity in self._identities])

    def prepare_label_set(self, label_set: cache.LabelSet) -> None:
        source = paths.canonicalize_path(self._annotations.source)
        requested = dict(zip(self._identities, self._entries, strict=True))
        pack_index = packs.PackIndex(label_set.root, requested)
        required_packs = pack_index.list_required_packs()
        cache.evict_stale_entries(label_set, source, required_packs, pack_index.stale_packs)
        pack_index.copy_missing_images(validate=self._get_record)
        label_set.write_dependencies(cache.Dependencies(source, pack_index.list_required_packs()))
        sizes = collections.Counter(entry.split for entry in self._entries)
        splits = {split: self._iter_rows(split, pack_index.packed_images) for split in sizes}
        _write_label_set(label_set, builders.PACK_REFERENCE_FEATURES, splits, sizes)

    def _iter_rows(
        self, split: str, packed_images: Mapping[packs.FileIdentity, packs.PackedImage]
    ) -> Iterator[_Row]:
        for entry, identity in zip(self._entries, self._identities, strict=True):
            if entry.split == split:
                packed = packed_images[identity]
                reference = {"pack": packed.pack, "row": packed.row}
                yield self._get_record(entry, packed.size), reference, packed.content_digest

    def _get_record(self, entry: Entry, size: tuple[int, int]) -> Record:
        """Returns the entry's record with validated boxes, which is computed once and cached."""
        if id(entry) not in self._records:
            record = entry.to_record(size, skip_empty=True)
            name, event, group = map(
                paths.escape_surrogates, (record.name, record.event, record.group)
            )
            record = dataclasses.replace(record, name=name, event=event, group=group)
            self._records[id(entry)] = record
        return self._records[id(entry)]

    def count_excluded(self, retained_count: int) -> collections.Counter[str]:
        annotated_count = sum(len(entry.people) for entry in self._annotations.entries)
        description = "boxes that are empty"
        if self.as_stored:
            description += " or outside their image"
        return self._annotations.excluded_counts + collections.Counter(
            {description: annotated_count - retained_count}
        )


def compute_digest(entries: Sequence[Entry]) -> str:
    """Returns the `Source.digest` of images that have been given their splits."""
    return hash_repr([_get_digest_fields(entry) for entry in _sort_by_split(entries)])


def _sort_by_split(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for split in SPLITS for entry in entries if entry.split == split]


def _write_label_set(
    label_set: cache.LabelSet,
    image_features: Mapping[str, Any],
    splits: Mapping[str, Iterator[_Row]],
    sizes: Mapping[str, int],
) -> None:
    """Writes a label set's records, with their statistics as its metadata."""
    statistics = _Statistics()

    def iter_examples(split: str) -> Iterator[builders.Example]:
        rows = create_progress_bar(f"Preparing {split}", sizes[split], splits[split])
        for record, image_fields, content_digest in rows:
            example = {field: getattr(record, field) for field in builders.LABEL_FEATURES}
            example["boxes"] = record.boxes.astype(np.float32)
            for field in PERSON_FIELDS:
                example[field] = record.get_numeric_field(field).astype(np.float32)
            statistics.add_record(split, record, example, content_digest)
            yield example | image_fields
        statistics.finish_split()

    features = {**builders.LABEL_FEATURES, **image_features}
    records = {split: iter_examples(split) for split in splits}
    builder = builders.PointLabels(
        label_set.root, label_set.key, features, records, statistics.metadata
    )
    builder.download_and_prepare()


class _Statistics:
    """Accumulates the metadata from which `Dataset` and `Split` are built without any record."""

    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {"splits": {}, "repeated": [], "doubled": 0}
        self._first_occurrences: dict[str, tuple[str, str]] = {}
        self._box_sizes: list[Sequence[float]] = []

    def add_record(
        self, split: str, record: Record, example: builders.Example, digest: str
    ) -> None:
        if split not in self.metadata["splits"]:
            self.metadata["splits"][split] = {
                "people": 0,
                "important": 0,
                "most_people": 0,
                "labelled": [],
                "names": [],
                "contents": [],
                "unknown": dict.fromkeys(PERSON_FIELDS, 0),
            }
        statistics = self.metadata["splits"][split]
        important, others = record.boxes[record.is_important], record.boxes[~record.is_important]
        if len(important):
            statistics["labelled"].append(len(statistics["names"]))
        statistics["names"].append(record.name)
        statistics["contents"].append(digest)
        statistics["people"] += len(record.boxes)
        statistics["important"] += len(important)
        statistics["most_people"] = max(statistics["most_people"], len(record.boxes))
        for field in PERSON_FIELDS:
            statistics["unknown"][field] += int(np.isnan(example[field]).sum())

        self._box_sizes += get_box_sizes(record.boxes).tolist()
        self.metadata["doubled"] += int((compute_iou(important, others) > SAME_BOX_IOU).sum())
        first_split, first_name = self._first_occurrences.setdefault(digest, (split, record.name))
        if first_split != split:
            pair = f"{first_name} ({first_split}) and {record.name} ({split})"
            self.metadata["repeated"].append(pair)

    def finish_split(self) -> None:
        self.metadata["box_kind"] = guess_box_kind(self._box_sizes)


def _get_file_identities(entries: Sequence[Entry]) -> list[packs.FileIdentity]:
    identities = list(map_in_threads(packs.get_file_identity, entries))
    errors = [error for error in identities if isinstance(error, UserError)]
    if len(errors) > 1:
        raise type(errors[0])(f"{errors[0]} Other images that cannot be read: {len(errors) - 1}.")
    return list(raise_first_error(identities))


def _get_digest_fields(entry: Entry) -> tuple[Any, ...]:
    """Returns the fields of one entry that `Source.digest` covers. Their order must not change."""
    record = entry.to_raw_record()
    image_fields = (record.name, record.event, record.group, entry.size)
    fields = (image_fields, record.boxes.tolist(), record.is_important.tolist())
    if entry.as_stored:
        return fields
    numbers = [record.get_numeric_field(field).tolist() for field in PERSON_FIELDS]
    return (*fields, entry.split, *numbers)
