"""Finds duplicate and near-duplicate images, such as the frames of a clip or a resized copy."""

import base64
import collections
import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from data_pipelines import images
from data_pipelines.datasets import cache
from data_pipelines.errors import UnreadableImageError
from data_pipelines.formats.annotations import Entry
from data_pipelines.records import Record
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_bytes
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import create_progress_bar

_SIGNATURE_SIZE = 12  # in cells along each side
_MIN_CORRELATION = 0.75
_MAX_COLOR_DIFFERENCE = 20  # of the mean colors, in levels
_BLOCK_ROWS = 1024


class Cluster(NamedTuple):
    """A set of images that must share a split.

    Attributes:
        members: Their indices.
        stored_keys: The split keys that earlier runs stored for them.
        first_unit: The split key to use if `stored_keys` is empty.
    """

    members: list[int]
    stored_keys: set[str]
    first_unit: str


class DuplicateIndex:
    """Stores each image's signature and its first split key, in one JSON table per directory.

    The keys let an image retain its split when near-duplicates of it are added. Without them, as on
    another machine, a cluster takes the key of its first name.
    """

    def __init__(self, entries: Sequence[Entry], units: Sequence[str]) -> None:
        """`units` has each image's group or, without one, its file name."""
        self._entries, self._units = entries, units
        self._directory = cache.get_root_directory() / cache.SIGNATURES_DIRECTORY
        self._tables: dict[Path, dict[str, dict[str, Any]]] = {}
        self._changed_files: set[Path] = set()
        locations = [self._locate_row(entry) for entry in entries]
        rows = map_in_threads(
            lambda index: self._read_row(index, *locations[index]), range(len(entries))
        )
        # An image that cannot be read has no duplicates. Preparing it reports the error.
        self._rows = [
            row if isinstance(row, dict) else {}
            for row in create_progress_bar("Finding duplicates", len(entries), rows)
        ]

    def find_clusters(self, is_grouped: Sequence[bool]) -> list[Cluster]:
        """Partitions the images, joining duplicates and those that are grouped under one unit."""
        from scipy.cluster.hierarchy import DisjointSet  # late, as few datasets need it

        sets = DisjointSet(range(len(self._entries)))
        first_of_unit: dict[str, int] = {}
        for index in itertools.compress(range(len(self._entries)), is_grouped):
            sets.merge(first_of_unit.setdefault(self._units[index], index), index)
        for pair in self._find_pairs():
            sets.merge(*pair)
        return [
            Cluster(
                sorted(members),
                {key for index in members if (key := self._get_key(index))},
                min(self._units[index] for index in members),
            )
            for members in sets.subsets()
        ]

    def save_keys(self, clusters: Iterable[Cluster], precedence: Callable[[str], int]) -> None:
        """Stores for each image the key that decided its split: the minimum by `precedence`."""
        for cluster in clusters:
            key = min(sorted(cluster.stored_keys), key=precedence, default=cluster.first_unit)
            for index in cluster.members:
                if self._rows[index] and self._get_key(index) != key:
                    self._rows[index].update(unit=self._get_unit_tag(index), key=key)
                    self._changed_files.add(self._locate_row(self._entries[index])[0])
        self._save_tables()

    def _get_key(self, index: int) -> str | None:
        """Returns the image's stored key, unless its group has changed since."""
        row = self._rows[index]
        return row["key"] if row.get("unit") == self._get_unit_tag(index) else None

    def _get_unit_tag(self, index: int) -> list[str]:
        return [self._entries[index].group, self._units[index]]

    def _find_pairs(self) -> Iterator[tuple[int, int]]:
        """Yields enough pairs to link all duplicates, and all near-duplicates without a `group`."""
        by_content = collections.defaultdict(list)
        for index, row in enumerate(self._rows):
            if row:
                by_content[row["content"]].append(index)
        yield from ((first, other) for first, *others in by_content.values() for other in others)
        indices = [
            index for index, row in enumerate(self._rows) if row and not self._entries[index].group
        ]
        signatures = [base64.b64decode(self._rows[index]["signature"]) for index in indices]
        shape = (-1, _SIGNATURE_SIZE, _SIGNATURE_SIZE, 3)
        cells = np.frombuffer(b"".join(signatures), np.uint8).reshape(shape)
        for first, second in find_similar_pairs(cells.astype(np.float32)):
            yield indices[first], indices[second]

    def _save_tables(self) -> None:
        with contextlib.suppress(OSError):  # the splits are valid without them
            for file in self._changed_files:
                paths.make_private_directory(self._directory)
                with files.replace_atomically(file, is_shared=True) as path:
                    path.touch(0o600)
                    path.write_text(json.dumps(self._tables[file]))

    def _locate_row(self, entry: Entry) -> tuple[Path, str]:
        """Loads the table of the image's directory. Returns its file, and the image's key in it."""
        directory, _, name = paths.canonicalize_path(entry.path).rpartition("/")
        digest = hash_bytes(directory.encode(errors="replace"))
        file = self._directory / f"{digest}.json"
        if file not in self._tables:
            self._tables[file] = {}
            with contextlib.suppress(OSError, ValueError):
                self._tables[file] = json.loads(file.read_bytes())
        return file, name

    def _read_row(self, index: int, file: Path, name: str) -> dict[str, Any]:
        entry, row = self._entries[index], self._tables[file].get(name, {})
        try:
            file_signature = paths.get_file_signature(entry.path)
            if row.get("stamp") == file_signature:
                return row
            if not entry.path.is_file():
                return {}
            content = entry.path.read_bytes()
        except (OSError, ValueError) as error:
            raise UnreadableImageError(str(error)) from None
        digest = hash_bytes(content)
        if row.get("content") != digest:
            signature = base64.b64encode(compute_signature(content).tobytes()).decode()
            row = {"content": digest, "signature": signature}
        row = self._tables[file][name] = row | {"stamp": file_signature}
        self._changed_files.add(file)
        return row


def compute_signature(content: bytes) -> np.ndarray:
    """Returns an image file's mean colors on a coarse grid."""
    record = Record(content, np.zeros((0, 4)))
    loaded = images.load_image(record, lambda _, *size: 2 * _SIGNATURE_SIZE / min(size))
    grid_size = (_SIGNATURE_SIZE, _SIGNATURE_SIZE)
    return cv2.resize(loaded.pixels, grid_size, interpolation=cv2.INTER_AREA)


def find_similar_pairs(cells: Float[np.ndarray, "images side side 3"]) -> Iterator[tuple[int, int]]:
    """Yields the pairs whose edges correlate, apart from those that earlier pairs already link.

    Edges, unlike colors, are not dominated by a sky above a ground.
    """
    count = len(cells)
    if count < 2:
        return
    edges = np.hstack([np.diff(cells, axis=axis).reshape(count, -1) for axis in (1, 2)])
    # The added constant keeps a blank image from matching any other.
    edges /= np.linalg.norm(edges, axis=1, keepdims=True) + _SIGNATURE_SIZE
    colors, components = cells.mean(axis=(1, 2)), np.arange(count)
    for start in range(0, count, _BLOCK_ROWS):
        stop = start + _BLOCK_ROWS
        is_correlated = edges[start:stop] @ edges[:stop].T > _MIN_CORRELATION
        for index, matches in enumerate(is_correlated, start):
            others = np.flatnonzero(matches[:index])
            others = others[abs(colors[others] - colors[index]).max(axis=1) < _MAX_COLOR_DIFFERENCE]
            for component in np.unique(components[others]).tolist():
                yield component, index
                components[components == component] = components[index]
