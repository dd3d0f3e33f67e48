"""A detector that reads the people's boxes from an annotation file."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from data_pipelines import images
from data_pipelines.boxes import get_box_sizes
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.formats.annotations import Entry
from data_pipelines.formats.box_kinds import detect_box_kind
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from data_pipelines.records import Record
from data_pipelines.utils import paths
from data_pipelines.utils.hashing import hash_json
from data_pipelines.utils.prefetch import map_in_threads
from point_jax.detectors.base import Detector

_LOGGER = logging.getLogger(__name__)

# Maps each path, as it was given, to its name within its input directory.
MediaFiles = dict[Path, str]

_BOX_SAMPLE_IMAGE_COUNT = 50


def make_empty_record(path: Path) -> Record:
    """Returns the record that a detector is called with."""
    return Record(path, np.zeros((0, 4)), name=str(path))


class _AnnotatedVideo:
    """Implements `VideoBoxes` for the entries of one video."""

    def __init__(self, entries: Sequence[Entry], has_every_frame: bool) -> None:
        self._entries = {entry.frame or 0: entry for entry in entries}
        self._last_frame = max(self._entries, default=-1)
        self._has_every_frame = has_every_frame
        self._step = min(np.diff(sorted(self._entries)).tolist(), default=1)
        self.has_ids = all(person.id for entry in entries for person in entry.people)

    def __contains__(self, frame: object) -> bool:
        if frame in self._entries:
            return True
        # If only every nth frame is annotated, those in between are skipped instead of empty.
        neighbors = range(cast(int, frame) - self._step + 1, cast(int, frame) + self._step)
        return self._has_every_frame and not any(other in self._entries for other in neighbors)

    def compute_digest(self) -> str:
        fields = [
            (frame, entry.size, [person[1:6] for person in entry.people])
            for frame, entry in sorted(self._entries.items())
        ]
        return hash_json(fields)

    def get_record(self, frame: int, size: tuple[int, int]) -> Record:
        """Drops any box that a tracker has let drift outside the frame."""
        if frame not in self._entries:
            return Record(b"", np.zeros((0, 4)), ids=[])
        entry = self._entries[frame]
        people = entry.to_record(size, skip_outside=True)
        people = dataclasses.replace(people, ids=np.array(people.ids).tolist())
        if self.has_ids and len(set(people.ids or ())) < len(people.boxes):
            location = entry.people[-1].location
            raise PhotoError(f"{entry.file}, {location}: two people of this frame share an id.")
        return people

    def check_frame_loss(self, frame: int, time: float) -> None:
        if self._last_frame >= frame:
            entry = self._entries[self._last_frame]
            raise PhotoError(
                f"{entry.path} has lost frames before {time:.1f} s, so the frame numbers of "
                f"{entry.file} are ambiguous from {frame} on. Replace the video, or re-encode it "
                "and find its boxes again."
            )

    def check_length(self, frame_count: int) -> None:
        last = self._entries.get(self._last_frame)
        if last and (last.frame or 0) >= frame_count:
            raise PhotoError(
                f"{last.file} has boxes past the end of {last.path}, which has {frame_count} "
                "frames. Check that it is of this video, and that a CSV counts frames from 0."
            )


class AnnotationDetector(Detector):
    """Looks up each image's boxes in a CSV or an export.

    Attributes:
        media_files: The files that were `discovered` in `input_paths`, and any missing ones that
            the annotations list among them. Without `input_paths`, all annotated files.
        annotation_files: The files that the boxes were read from.
        has_labels: Whether they mark the important people, which does not affect a ranking.
    """

    def __init__(
        self,
        file: Path,
        classes: Sequence[str],
        discovered: MediaFiles,
        input_paths: Sequence[Path],
        min_confidence: float | None = None,
    ) -> None:
        self.origin = file
        self._annotations = read_annotations(
            file, ClassSelection(classes, needs_labels=False), discovered or None
        )
        self._entries = {
            paths.canonicalize_path(entry.path): entry for entry in self._annotations.entries
        }
        self.annotation_files = {file, *(entry.file for entry in self._annotations.entries)}
        self.has_labels = self._annotations.has_important_column
        self._frames = collections.defaultdict(list)
        for entry in self._annotations.entries:
            if entry.frame is not None:
                self._frames[paths.canonicalize_path(entry.path)].append(entry)
        if min_confidence is not None:
            for entry in self._annotations.entries:
                _filter_by_confidence(entry, min_confidence)
        self.media_files = {entry.path: entry.name for entry in self._entries.values()}
        if input_paths:
            self._check_coverage(discovered)
            self.media_files = discovered | self._find_missing_files(discovered, input_paths)
        if not self.media_files:
            raise UserError(f"{file} refers to no image; name their directory after the flags.")
        self.box_sizes = self._sample_box_sizes()
        self.finds = self._annotations.box_kind or detect_box_kind(self.box_sizes)

    def __call__(self, record: Record) -> Record:
        path = cast(Path, record.image)
        entry = self._entries.get(paths.canonicalize_path(path))
        if entry is None:
            return self._handle_unlisted(path)
        size = images.size_of(dataclasses.replace(record, as_stored=entry.as_stored))
        return dataclasses.replace(entry.to_record(size), image=record.image, name=record.name)

    def detect_each(
        self, records: Iterable[Record | UserError], scale_needed: images.ScaleNeeded | None = None
    ) -> Iterator[Record | UserError]:
        return map_in_threads(self, records)  # without decoding

    def get_known_record(self, path: Path, size: tuple[int, int]) -> Record:
        entry = self._entries.get(paths.canonicalize_path(path))
        return entry.to_record(size) if entry else self._handle_unlisted(path)

    def get_video_boxes(self, video: Path) -> _AnnotatedVideo:
        entries = self._frames.get(paths.canonicalize_path(video), [])
        return _AnnotatedVideo(entries, self._annotations.has_every_frame)

    def _sample_box_sizes(self) -> list[Sequence[float]]:
        listed = (
            path for path in self.media_files if paths.canonicalize_path(path) in self._entries
        )
        sample = itertools.islice(
            itertools.filterfalse(paths.is_video, listed), _BOX_SAMPLE_IMAGE_COUNT
        )
        records = map_in_threads(self, map(make_empty_record, sample))
        sizes = [
            size
            for record in records
            if isinstance(record, Record)
            for size in get_box_sizes(record.boxes)
        ]
        for entries in self._frames.values():  # adjacent frames would be redundant
            for entry in entries[:: len(entries) // 5 + 1]:
                sizes += [person.left_top_width_height[2:] for person in entry.people]
        return sizes

    def _handle_unlisted(self, path: Path) -> Record:
        if self._annotations.lists_every_image:
            raise PhotoError(f"{self.origin} does not list {path}; add it, or leave the image out.")
        return make_empty_record(path)

    def _check_coverage(self, discovered: MediaFiles) -> None:
        """Raises `UserError` if the annotations refer to neither these files nor their siblings."""
        keys = set(map(paths.canonicalize_path, discovered))
        directories = set(map(_get_parent_key, keys))
        is_covered = (
            key in keys or (_get_parent_key(key) in directories and entry.path.exists())
            for key, entry in self._entries.items()
        )
        if not any(is_covered):
            entries = self._annotations.entries
            example = f", such as {entries[0].path}" if entries else ""
            raise UserError(
                f"{self.origin} has boxes for none of these images, such as "
                f"{next(iter(discovered))}. Its paths are relative to its own directory{example}; "
                "move it, or fix them."
            )
        unlisted_count = len(keys - self._entries.keys())
        if unlisted_count:
            _LOGGER.warning(f"{self.origin} has no boxes for {unlisted_count} of the images.")

    def _find_missing_files(
        self, discovered: MediaFiles, input_paths: Sequence[Path]
    ) -> MediaFiles:
        """Returns annotated files that do not exist, so that a mistyped name is an error."""
        keys = set(map(paths.canonicalize_path, discovered))
        named_directories = [path for path in input_paths if path.is_dir()]
        directories = {
            _get_parent_key(paths.canonicalize_path(path)): path.parent for path in discovered
        }
        directories |= {f"{path.resolve()}/": path for path in named_directories}
        missing, unrelated = {}, []
        for key, entry in self._entries.items():
            if key in keys or entry.path.exists():
                continue
            if named_directories and _get_parent_key(key) in directories:
                missing[directories[_get_parent_key(key)] / entry.path.name] = entry.name
            else:
                unrelated.append(entry.path)
        if unrelated:
            _LOGGER.warning(
                f"{self.origin} names {len(unrelated)} images that do not exist, "
                f"such as {unrelated[0]}."
            )
        return missing


def _filter_by_confidence(entry: Entry, min_confidence: float) -> None:
    for person in entry.people:
        if np.isnan(person.confidence):
            raise UserError(
                f"{entry.file}, {person.location}: the box has no confidence, which "
                "--min_confidence needs. Add one, or remove the flag."
            )
    entry.people = [person for person in entry.people if person.confidence >= min_confidence]


def _get_parent_key(key: str) -> str:
    return key[: key.rfind("/") + 1]
