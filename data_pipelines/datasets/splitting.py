"""Assigns splits. A random split depends only on an image's group, its duplicates and the seed."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence

from data_pipelines.datasets.duplicates import Cluster, DuplicateIndex
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Entry
from data_pipelines.records import SPLITS

_HELD_OUT_FRACTION = 0.15  # for val, and again for test
_AUGMENTED_COPY = re.compile(r"([^/]+)\.rf\.\w+\.\w+$")  # how Roboflow names an image's copies
_MAX_SEED_COUNT, _MAX_HASH_COUNT = 1000, 10**6


def assign_groups(entries: Sequence[Entry], pattern: str) -> None:
    """Sets each missing group to `pattern`'s first capture group, or its match, in the name."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UserError(
            f"config.data.group_pattern is {pattern!r}, which is not a regular expression: {error}."
        ) from None
    for entry in entries:
        if pattern and not entry.group:
            match = regex.search(entry.name)
            if not match:
                raise UserError(
                    f"config.data.group_pattern is {pattern!r}, which finds no group in "
                    f"{entry.name}; fix it."
                )
            captured = match[1] if regex.groups else match[0]
            entry.group = captured or ""


def get_unassigned_entries(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the images whose split depends on the seed."""
    unassigned_splits = ("", "train") if _find_missing_splits(entries) else ("",)
    return [entry for entry in entries if entry.split in unassigned_splits]


def _find_missing_splits(entries: Sequence[Entry]) -> list[str]:
    """Returns the splits that the data lacks, and that are therefore taken out of train."""
    declared_splits = {entry.split for entry in entries}
    missing = [split for split in SPLITS[1:] if split not in declared_splits]
    return missing if "train" in declared_splits else []


def restore_splits(
    entries: Sequence[Entry], seed: int, overrides: Mapping[str, str]
) -> list[Entry]:
    """Returns copies of `entries`, with the splits of `StoredSplits.overrides` and `seed`."""
    return [
        dataclasses.replace(entry, split=overrides.get(entry.name, split))
        for entry, split in zip(entries, _split_by_unit(entries, seed), strict=True)
    ]


def assign_splits(entries: Sequence[Entry], seed: int) -> tuple[list[str], dict[str, str]]:
    """Fills in the splits that are not given, with duplicates and near-duplicates in one split.

    Returns:
        Notes for the summary, and the `StoredSplits.overrides` that restore these splits.
    """
    declared_splits = {entry.split for entry in entries}
    unassigned_count = len(get_unassigned_entries(entries))
    notes, overrides = [], {}
    if split_names := [split for split in SPLITS if split in declared_splits]:
        notes.append(
            "Splits that the data names, by a column, list, directory or file: "
            f"{', '.join(split_names)}."
        )
    if unassigned_count:
        missing = " and ".join(_find_missing_splits(entries))
        is_from_train = missing and all(declared_splits)
        description = f"{missing} splits out of train" if is_from_train else "splits"
        notes.append(
            f"Made {description} for {unassigned_count} images, with config.data.split_seed={seed}."
        )
        index = DuplicateIndex(entries, [_get_split_unit(entry) for entry in entries])
        clusters = index.find_clusters([_is_grouped(entry) for entry in entries])
        splits = _split_by_cluster(entries, clusters, seed)
        notes += _describe_clusters(entries, clusters, splits)
        notes += _check_every_split_is_labelled(entries, clusters, seed)
        index.save_keys(clusters, lambda key: SPLITS.index(_hash_to_split(key, seed)))
        unit_splits = _split_by_unit(entries, seed)
        for entry, unit_split, split in zip(entries, unit_splits, splits, strict=True):
            entry.split = split
            if split != unit_split:
                overrides[entry.name] = split
    group_splits = {(entry.group, entry.split) for entry in entries if entry.group}
    recurrence_count = len(group_splits) - len({group for group, _ in group_splits})
    if recurrence_count:
        notes.append(
            f"Groups recur in another split {recurrence_count} times, which inflates the scores."
        )
    return notes, overrides


def _hash_to_split(key: str, seed: int) -> str:
    digest = hashlib.sha256(f"{seed} {key}".encode(errors="replace")).digest()
    fraction = int.from_bytes(digest[:8]) / 2**64
    if fraction < _HELD_OUT_FRACTION:
        return "test"
    return "val" if fraction < 2 * _HELD_OUT_FRACTION else "train"


def _split_by_unit(entries: Sequence[Entry], seed: int) -> list[str]:
    """Returns each image's split, without regard to duplicates. Stored runs depend on it."""
    missing = _find_missing_splits(entries)
    unassigned_ids = set(map(id, get_unassigned_entries(entries)))
    declared_by_unit = {
        _get_split_unit(entry): entry.split
        for entry in entries
        if id(entry) not in unassigned_ids and _is_grouped(entry)
    }

    def choose_split(entry: Entry) -> str:
        if id(entry) not in unassigned_ids:
            return entry.split
        unit = _get_split_unit(entry)
        split = _hash_to_split(unit, seed)
        if entry.split:
            return split if split in missing and unit not in declared_by_unit else "train"
        return declared_by_unit.get(unit, split)

    return [choose_split(entry) for entry in entries]


def _split_by_cluster(
    entries: Sequence[Entry], clusters: Sequence[Cluster], seed: int
) -> list[str]:
    """Returns each image's split. A cluster takes the earliest in `SPLITS` that a member has had.

    An image therefore never moves into a split that scores a model which was trained on it.
    """
    splits = _split_by_unit(entries, seed)
    missing = _find_missing_splits(entries)
    unassigned_ids = set(map(id, get_unassigned_entries(entries)))
    for members, stored_keys, first_unit in clusters:
        if {*stored_keys, *(_get_split_unit(entries[index]) for index in members)} == {first_unit}:
            continue
        movable = [index for index in members if id(entries[index]) in unassigned_ids]
        declared = {entries[index].split for index in set(members) - set(movable)}
        candidates = declared | {_hash_to_split(key, seed) for key in stored_keys}
        split = min(candidates or {_hash_to_split(first_unit, seed)}, key=SPLITS.index)
        if split not in missing and any(entries[index].split for index in movable):
            split = "train"  # the declared split of these members
        for index in movable:
            splits[index] = split
    return splits


def _describe_clusters(
    entries: Sequence[Entry], clusters: Sequence[Cluster], splits: Sequence[str]
) -> list[str]:
    linked = [
        cluster.members
        for cluster in clusters
        if len({_get_split_unit(entries[index]) for index in cluster.members}) > 1
    ]
    if not linked:
        return []
    notes = [
        f"Kept {sum(map(len, linked))} duplicates and near-duplicates together in one split, "
        f"in {len(linked)} sets; config.data.group_pattern='.*' separates all but exact copies."
    ]
    if leaking := [members for members in linked if len({splits[index] for index in members}) > 1]:
        notes.append(
            f"The declared splits separate {len(leaking)} of those sets, such as that of "
            f"{entries[leaking[0][0]].name}, which inflates the scores."
        )
    return notes


def _check_every_split_is_labelled(
    entries: Sequence[Entry], clusters: Sequence[Cluster], seed: int
) -> list[str]:
    """Returns a note, with a better seed, if `seed` leaves a split without important people."""
    unassigned_ids = set(map(id, get_unassigned_entries(entries)))
    is_labelled = [
        id(entry) not in unassigned_ids or any(person.important for person in entry.people)
        for entry in entries
    ]

    def fills_all_splits(seed: int) -> bool:
        splits = _split_by_cluster(entries, clusters, seed)
        return set(itertools.compress(splits, is_labelled)) >= set(SPLITS)

    if fills_all_splits(seed):
        return []
    seed_count = min(_MAX_SEED_COUNT, max(_MAX_HASH_COUNT // len(entries), 10))
    if sum(is_labelled) < len(SPLITS):  # no seed can fill them
        seed_count = 0
    other_seed = next(filter(fills_all_splits, range(seed_count)), None)
    hint = f"add images, or pass --config.data.split_seed={other_seed}."
    if other_seed is None:
        hint = "it takes three labelled groups or images to fill them all."
    return [f"That leaves a split with no important person: {hint}"]


def _is_grouped(entry: Entry) -> bool:
    """Returns whether the entry belongs to a group. A shared file name alone is not a group."""
    return bool(entry.group or _AUGMENTED_COPY.search(entry.name))


def _get_split_unit(entry: Entry) -> str:
    """Returns a key that is equal for images that must share a split.

    Without a group it is the file's name, which, unlike its path, stays the same after a move.
    """
    copy = _AUGMENTED_COPY.search(entry.name)
    return entry.group or (copy[1] if copy else entry.path.name)
