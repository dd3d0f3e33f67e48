"""A prepared dataset and its splits."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.boxes import BoxKind
from data_pipelines.errors import UserError
from data_pipelines.records import PERSON_FIELDS, Record
from data_pipelines.utils import paths


@dataclasses.dataclass(frozen=True)
class Split(Sequence[Record]):
    """The prepared records of one split, which are read from the cache on demand.

    Attributes:
        source: A sequence of the stored examples, each a dictionary.
        labelled_indices: The indices of the records that have an important person.
        names: The name of each record.
        content_digests: A digest of the bytes of each record's image.
        person_count: The number of people in all records.
        important_count: The number of important people in all records.
        max_person_count: The largest number of people in one image.
        missing_counts: For each of `PERSON_FIELDS`, the number of people without a value.
        as_stored: The value of `Record.as_stored` for every record.
    """

    source: Any
    labelled_indices: Sequence[int]
    names: Sequence[str]
    content_digests: Sequence[str]
    person_count: int
    important_count: int
    max_person_count: int
    missing_counts: Mapping[str, int]
    as_stored: bool

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        example = self.source[range(len(self))[index]]
        return Record(
            image=example["image"],
            boxes=example["boxes"].reshape(-1, 4),
            labels=example["labels"].astype(bool),
            as_stored=self.as_stored,
            **{field: example[field].decode() for field in ("name", "event", "group")},
            **{field: example[field] for field in PERSON_FIELDS},
        )

    def group_by_clip(self) -> list[list[int]]:
        """Returns the indices of each group's records, in the natural order of their names."""
        by_group = collections.defaultdict(list)
        sort_keys = [_get_natural_sort_key(name) for name in self.names]
        for index in sorted(range(len(self)), key=sort_keys.__getitem__):
            by_group[self[index].group or index].append(index)
        return list(by_group.values())

    def sample_evenly(self, count: int) -> Sequence[int]:
        """Returns up to `count` of the `labelled_indices`, evenly spaced over the split."""
        step = max(len(self.labelled_indices) // count, 1)
        return self.labelled_indices[::step][:count]


def _get_natural_sort_key(name: str) -> list[Any]:
    """Returns a key that sorts 9.jpg before 10.jpg."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A prepared dataset.

    Attributes:
        path: The path that it was opened with, or "scenes".
        box_kind: Whether its boxes are faces or bodies.
        synthetic: Whether it is the built-in scenes.
        digest: Identifies its annotations. It stays the same when the dataset is moved.
        splits: Its splits by name, without any that is empty.
        samples_file: An image file that shows a few records with their boxes.
        notes: Sentences that report what was inferred or excluded while reading it.
        excluded_counts: The counts of excluded boxes and images, by description.
        split_overrides: The `StoredSplits.overrides` that restore its splits.
    """

    path: str
    box_kind: BoxKind
    synthetic: bool
    digest: str
    splits: Mapping[str, Split]
    samples_file: Path
    notes: Sequence[str]
    excluded_counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    split_overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def get_split(self, name: str) -> Split:
        """Returns a split, or raises `UserError` if it is missing or has no important person."""
        if name in self.splits and self.splits[name].labelled_indices:
            return self.splits[name]
        cause = f"{self.path}: nobody in the {name} split is labelled important."
        if name not in self.splits:
            cause = f"{self.path} has no {name} split, only {', '.join(self.splits)}."
        raise UserError(" ".join([cause, *(note for note in self.notes if "split" in note)]))

    def get_train_val_digests(self) -> frozenset[str]:
        """Returns the digests of the images that are used to train or to select a model."""
        return frozenset(
            [*self.get_split("train").content_digests, *self.get_split("val").content_digests]
        )

    def format_summary(self) -> str:
        """Formats the counts of each split and the notes, for display."""
        lines = [
            f"{name}: {len(split)} images, {split.person_count} people, {split.important_count} "
            "important"
            for name, split in self.splits.items()
        ]
        lines += [*self.notes, f"See whether the boxes fit: {self.samples_file}"]
        heading = f"Prepared {self.path}, with {self.box_kind} boxes."
        return paths.escape_surrogates("\n  ".join([heading, *lines]))
