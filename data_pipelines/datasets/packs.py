"""Copies images into packs, so that each is copied once, regardless of changes to its labels."""

import itertools
import json
import os
import random
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from array_record.python.array_record_data_source import ArrayRecordDataSource

from data_pipelines import images
from data_pipelines.datasets import builders, cache
from data_pipelines.errors import UnreadableImageError
from data_pipelines.formats.annotations import Entry
from data_pipelines.images.errors import make_read_error
from data_pipelines.records import Record
from data_pipelines.utils import paths
from data_pipelines.utils.hashing import hash_bytes
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import raise_first_error

_PACK_BYTES = 200 * 10**6
_STALENESS_SAMPLE_SIZE = 200  # images of each pack


class FileIdentity(NamedTuple):
    """Identifies one version of an image file without reading it."""

    path: str
    byte_count: int
    mtime: float
    as_stored: bool


class PackedImage(NamedTuple):
    """The location of an image's copy, its decoded width and height, and its content digest."""

    pack: str
    row: int
    size: tuple[int, int]
    content_digest: str


def get_file_identity(entry: Entry) -> FileIdentity:
    """Returns the identity of an annotated image, or raises an error that names the image."""
    try:
        status = entry.path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise UnreadableImageError(
            f"{entry.path} is annotated but does not exist; restore the file, "
            f"or remove it from {entry.file}."
        ) from None
    except OSError as error:
        raise make_read_error(entry.path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableImageError(f"{entry.path} is not a file; remove it from {entry.file}.")
    return FileIdentity(str(entry.path.resolve()), status.st_size, status.st_mtime, entry.as_stored)


class PackIndex:
    """Locates the `requested` images in the cache's packs. Requires the write lock.

    Attributes:
        packed_images: The requested images that have a copy.
        stale_packs: The packs in which most bytes belong to changed or deleted images. No new label
            set references them, so that they can be evicted.
    """

    def __init__(self, root: Path, requested: Mapping[FileIdentity, Entry]) -> None:
        self._root, self._requested = root, requested
        self._known_sizes: dict[FileIdentity, tuple[int, int]] = {}
        self.packed_images: dict[FileIdentity, PackedImage] = {}
        self.stale_packs: set[str] = set()
        current = {identity.path: identity for identity in requested}
        index_files = (root / cache.PACKS_DIRECTORY).glob(f"*/{cache.VERSION}/metadata.json")
        for index_file in sorted(index_files):
            directory = index_file.parents[1]
            if directory.suffix:  # its removal was interrupted
                continue
            packed = _read_index(index_file, directory.name)
            usable = {
                identity: image for identity, image in packed.items() if identity in requested
            }
            if _is_stale(list(packed), current):
                self.stale_packs.add(directory.name)
                self._known_sizes |= {identity: image.size for identity, image in usable.items()}
            else:
                self.packed_images |= usable

    def list_required_packs(self) -> list[str]:
        """Returns the names of the packs that hold the `packed_images`."""
        return sorted({image.pack for image in self.packed_images.values()})

    def copy_missing_images(self, validate: Callable[[Entry, tuple[int, int]], object]) -> None:
        """Copies the other requested images into new packs, and adds them to `packed_images`.

        Args:
            validate: Is called with each entry and its image's size, so that an invalid box fails
                early.
        """

        def read_image(identity: FileIdentity) -> tuple[bytes, tuple[int, int], str]:
            entry = self._requested[identity]
            try:
                content = entry.path.read_bytes()
            except OSError as error:
                raise make_read_error(entry.path, error) from None
            size = self._known_sizes.get(identity) or _decode_size(entry, content)
            validate(entry, size)
            return content, size, hash_bytes(content)

        missing = [identity for identity in self._requested if identity not in self.packed_images]
        results = raise_first_error(map_in_threads(read_image, missing))
        copies = iter(create_progress_bar("Copying images", len(missing), results))
        for identities in _partition_into_packs(missing):
            self._write_pack(identities, itertools.islice(copies, len(identities)))

    def _write_pack(
        self,
        identities: Sequence[FileIdentity],
        copies: Iterator[tuple[bytes, tuple[int, int], str]],
    ) -> None:
        name = secrets.token_hex(8)
        index = []

        def iter_examples() -> Iterator[builders.Example]:
            for row, (content, size, digest) in enumerate(copies):
                index.append((identities[row], size, digest))
                self.packed_images[identities[row]] = PackedImage(name, row, size, digest)
                yield {"image": content}

        splits = {"photos": iter_examples()}
        builder = builders.PointPacks(
            self._root, name, builders.IMAGE_FEATURES, splits, {"photos": index}
        )
        builder.download_and_prepare()


class PackReader:
    """Reads images from the packs, each of which it opens on first use."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._sources: dict[str, ArrayRecordDataSource] = {}

    def read_image(self, pack: str, row: int) -> bytes:
        """Returns the bytes of an image's file."""
        if pack not in self._sources:
            directory = self._root / cache.PACKS_DIRECTORY / pack / cache.VERSION
            self._sources[pack] = ArrayRecordDataSource(list(directory.glob("*.array_record*")))
        return builders.parse_image_bytes(self._sources[pack][row])


def _read_index(file: Path, pack: str) -> dict[FileIdentity, PackedImage]:
    packed = {}
    index = json.loads(file.read_bytes())["photos"]
    for row, (identity, (width, height), digest) in enumerate(index):
        packed[FileIdentity(*identity)] = PackedImage(pack, row, (width, height), digest)
    return packed


def _decode_size(entry: Entry, content: bytes) -> tuple[int, int]:
    """Decodes an image at the smallest scale, which detects corruption, and returns its size."""
    record = Record(content, np.zeros((0, 4)), entry.name, as_stored=entry.as_stored)
    return images.load_image(record, lambda *_: 0).size


def _partition_into_packs(identities: Sequence[FileIdentity]) -> Iterator[list[FileIdentity]]:
    """Divides images, in order, into packs of about `_PACK_BYTES`."""
    pack: list[FileIdentity] = []
    total = 0
    for identity in identities:
        pack.append(identity)
        total += identity.byte_count
        if total >= _PACK_BYTES:
            yield pack
            pack, total = [], 0
    if pack:
        yield pack


def _is_stale(identities: Sequence[FileIdentity], current: Mapping[str, FileIdentity]) -> bool:
    """Returns whether most of a pack's bytes are outdated, estimated from a sample."""
    sample = random.Random(0).sample(identities, min(len(identities), _STALENESS_SAMPLE_SIZE))
    outdated = sum(identity.byte_count for identity in sample if _is_outdated(identity, current))
    return 2 * outdated > sum(identity.byte_count for identity in sample)


def _is_outdated(identity: FileIdentity, current: Mapping[str, FileIdentity]) -> bool:
    """Returns whether an image's file has changed or been deleted. `current` avoids a `stat`."""
    if identity.path in current:
        latest = current[identity.path]
        return (latest.byte_count, latest.mtime) != (identity.byte_count, identity.mtime)
    if not paths.is_local(identity.path):  # preparing one dataset must not contact another's bucket
        return False
    try:
        status = os.stat(identity.path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return (status.st_size, status.st_mtime) != (identity.byte_count, identity.mtime)
