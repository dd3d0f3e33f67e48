"""The dataset cache: its directory layout, locks and eviction.

    $TFDS_DATA_DIR/
      point_packs/NAME/VERSION/    copies of images, which any number of label sets may share
      point_labels/KEY/VERSION/    a label set: records that point into the packs
      point_labels/KEY/uses.json   the path of its annotations, and the packs that it needs
      point_labels/KEY/reading.lock
      point_labels/writing.lock
      point_signatures/            image signatures and split keys, for duplicate detection

One process at a time writes or removes anything, and holds `writing.lock` meanwhile. Readers do
not wait for it. Each holds a shared lock on its label set, which also protects that set's packs.
"""

import collections
import contextlib
import errno
import fcntl
import json
import logging
import os
import shutil
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from data_pipelines.errors import UserError
from data_pipelines.utils import paths

_LOGGER = logging.getLogger(__name__)

VERSION = "2.0.0"  # increment it when the same files would be prepared differently
LABELS_DIRECTORY = "point_labels"
PACKS_DIRECTORY = "point_packs"
SIGNATURES_DIRECTORY = "point_signatures"
_ENTRY_PATTERN = "[0-9a-f]" * 16  # matches a label set's key and a pack's name
_READ_LOCK_FILE, _DEPENDENCIES_FILE, _DELETION_SUFFIX = "reading.lock", "uses.json", ".removed"
_LABEL_SETS_PER_SOURCE = 4
_EXPIRY_SECONDS = 30 * 24 * 3600
_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_root_directory() -> Path:
    """Returns the root directory of the cache, which other TFDS datasets may share."""
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser().absolute()


class Dependencies(NamedTuple):
    """The path of a label set's annotations, and the names of its packs."""

    source: str
    packs: Sequence[str]


class LabelSet:
    """The directory of one label set, which need not exist yet."""

    def __init__(self, root: Path, key: str) -> None:
        self.root, self.key = root, key
        self.directory = root / LABELS_DIRECTORY / key
        self.records_directory = self.directory / VERSION
        self.samples_file = self.records_directory / "samples.png"
        self.lock_file = self.directory / _READ_LOCK_FILE

    def read_dependencies(self) -> Dependencies | None:
        """Returns the label set's dependencies, or None if its preparation has not written them."""
        try:
            return Dependencies(**json.loads((self.directory / _DEPENDENCIES_FILE).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def is_prepared(self) -> bool:
        """Returns whether the records and all of their packs exist."""
        dependencies = self.read_dependencies()
        if dependencies is None or not self.records_directory.exists():
            return False
        return all(
            (self.root / PACKS_DIRECTORY / pack / VERSION).exists() for pack in dependencies.packs
        )

    def create_and_lock(self) -> "Lease":
        """Creates the directory if it is missing, and leases it. Requires the write lock."""
        self.directory.mkdir(exist_ok=True)
        self.lock_file.touch()
        return Lease(self.lock_file)

    def clear_contents(self) -> None:
        """Deletes the remains of an earlier preparation. Requires the write lock."""
        (self.directory / _DEPENDENCIES_FILE).unlink(missing_ok=True)
        for directory in filter(Path.is_dir, list(self.directory.iterdir())):
            shutil.rmtree(directory)

    def write_dependencies(self, dependencies: Dependencies) -> None:
        (self.directory / _DEPENDENCIES_FILE).write_text(json.dumps(dependencies._asdict()))


class Lease:
    """A shared lock that prevents the eviction of a label set and its packs while it lives.

    A copy that is sent to a worker process acquires its own lock. The operating system releases the
    lock of a process that is killed.

    Raises:
        FileNotFoundError: The label set does not exist, or has just been evicted.
    """

    def __init__(self, lock: Path) -> None:
        self._lock = lock
        descriptor = os.open(lock, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), lock.stat()):
            raise FileNotFoundError(lock)  # it was evicted and recreated while this process waited
        os.utime(lock)  # the lock's modification time is the set's last use

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self._lock,)


def restrict_files(directory: Path) -> None:
    """Makes the files under `directory` readable only by their owner, as images may be private."""
    for file in filter(Path.is_file, directory.rglob("*")):
        file.chmod(0o600)


@contextlib.contextmanager
def acquire_write_lock(root: Path) -> Iterator[None]:
    """Acquires the cache's exclusive write lock, waiting for any process that holds it."""
    for name in (LABELS_DIRECTORY, PACKS_DIRECTORY):
        paths.make_private_directory(root / name)
    lock = filelock.FileLock(root / LABELS_DIRECTORY / "writing.lock")
    try:
        acquired = lock.acquire(timeout=5)
    except filelock.Timeout:
        _LOGGER.info(f"Waiting for another process that is preparing data in {root}.")
        acquired = lock.acquire()
    with acquired:
        yield


@contextlib.contextmanager
def translate_write_errors(root: Path) -> Iterator[None]:
    """Converts errors of a full or read-only cache to `UserError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # ArrayRecord raises a RuntimeError, which has the system's message but not its number.
        messages = map(os.strerror, _OUT_OF_SPACE_ERRNOS)
        causes = [message for message in messages if message in str(error)]
        if not causes and not isinstance(error, OSError):
            raise
        raise UserError(
            f"The dataset cache {root} cannot be written ({causes[0] if causes else error}). It "
            "needs as much space as the images; free some, or set TFDS_DATA_DIR to another "
            "directory."
        ) from None


def evict_stale_entries(
    new_label_set: LabelSet,
    source: str,
    required_packs: Collection[str],
    stale_packs: Collection[str],
) -> None:
    """Evicts expired, incomplete, superseded and unreferenced entries, except leased ones.

    Requires the write lock.

    Args:
        new_label_set: The label set that is about to be written.
        source: The path of its annotations.
        required_packs: The existing packs that it will reference.
        stale_packs: The packs in which most images have changed or been deleted.
    """
    root = new_label_set.root
    retained_packs = set(required_packs)
    retained_counts = collections.Counter([source])
    for last_use, label_set in _list_by_last_use(root):
        if label_set.key == new_label_set.key:
            continue
        dependencies = label_set.read_dependencies() or Dependencies("", ())
        is_finished = any(label_set.directory.glob("[0-9]*"))  # by any version of point_jax
        is_useful = (
            is_finished
            and not _has_expired(last_use)
            and retained_counts[dependencies.source] < _LABEL_SETS_PER_SOURCE
            and not any(pack in stale_packs for pack in dependencies.packs)
        )
        if is_useful or not _mark_unless_locked(label_set):
            retained_counts[dependencies.source] += 1
            retained_packs.update(dependencies.packs)

    for pack in list((root / PACKS_DIRECTORY).glob(_ENTRY_PATTERN)):
        if pack.name not in retained_packs:
            _mark_for_deletion(pack)
    for kind in (LABELS_DIRECTORY, PACKS_DIRECTORY):
        for directory in list((root / kind).glob(_ENTRY_PATTERN + _DELETION_SUFFIX)):
            shutil.rmtree(directory, ignore_errors=True)


def _list_by_last_use(root: Path) -> list[tuple[float, LabelSet]]:
    """Returns every label set with the time of its last use, the most recent first."""
    entries = []
    for directory in (root / LABELS_DIRECTORY).glob(_ENTRY_PATTERN):
        label_set = LabelSet(root, directory.name)
        last_use = label_set.lock_file.stat().st_mtime if label_set.lock_file.exists() else 0
        entries.append((last_use, label_set))
    return sorted(entries, key=lambda pair: pair[0], reverse=True)


def _has_expired(last_use: float) -> bool:
    return time.time() - last_use > _EXPIRY_SECONDS


def _mark_unless_locked(label_set: LabelSet) -> bool:
    """Marks `label_set` for deletion unless it is leased. Returns whether it did."""
    try:
        with label_set.lock_file.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _mark_for_deletion(label_set.directory)
    except OSError:  # a process is reading it, or it belongs to another user
        return False


def _mark_for_deletion(directory: Path) -> bool:
    """Renames `directory`, so that an interrupted deletion leaves nothing under the valid name."""
    try:
        directory.rename(directory.with_suffix(_DELETION_SUFFIX))
    except OSError:
        return False
    return True
