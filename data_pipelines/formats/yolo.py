"""Reads a YOLO directory, which has a text file for each image and a line for each box."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import UserError
from data_pipelines.formats import label_files, split_discovery, yolo_layout
from data_pipelines.formats.annotations import NORMALIZED_SIZE, Annotations, Person
from data_pipelines.formats.classes import ClassSelection, add_people
from data_pipelines.formats.split_discovery import SplitSource
from data_pipelines.formats.spreadsheet import read_text

# Text files of these names are not labels, unless an image has the name.
_RESERVED_STEM = re.compile(r"classes|readme.*|train|val|valid|test", re.I)
_LINE_FORMAT_HINT = (
    "write class, center x, center y, width, height, and perhaps a confidence and a track id"
)


class _Line(NamedTuple):
    """One parsed line. `extra_tokens` are those after the box."""

    location: str
    class_token: str
    class_name: str
    box: tuple[float, float, float, float]
    extra_tokens: Sequence[str]


class _LabelFile(NamedTuple):
    lines: list[_Line]
    error_message: str


def is_label(file: Path) -> bool:
    """Returns whether `file` may be a label file, judging by its name."""
    return file.suffix.lower() == ".txt" and not _RESERVED_STEM.fullmatch(file.stem)


def has_boxes(file: Path) -> bool:
    """Returns whether `file` is a label file with at least one box."""
    return is_label(file) and bool(_read_label(file, {}).lines)


def read_yolo(
    source: Path, classes: ClassSelection, requested_images: Mapping[Path, str] | None = None
) -> Annotations:
    """Reads the dataset in a directory, or the one that a YAML file or an obj.data describes.

    A label file is beside its image, or under `labels` if the image is under `images`. The labels
    of `requested_images` from elsewhere are looked up under the directory by name.
    """
    source = source.absolute().resolve()
    layout = yolo_layout.read_layout(source)
    files = label_files.list_unique_files([layout.directory, *_find_external_directories(layout)])
    text_files = [file for file in files if file.suffix.lower() == ".txt"]
    image_names = requested_images or label_files.select_images(layout.directory, files)
    matcher = label_files.LabelFileMatcher(layout.directory, text_files, image_names)
    annotations = matcher.annotations

    # The meaning of the classes and of the last column must not depend on `requested_images`.
    labels = {file: _read_label(file, layout.class_names) for file in text_files}
    counts = collections.Counter(dict.fromkeys(layout.class_names.values(), 0))
    counts.update(line.class_name for label in labels.values() for line in label.lines)
    roles = classes.resolve_roles(layout.directory, counts) if counts.total() else {}
    has_track_ids = _has_track_ids(labels)
    for entry in annotations.entries:
        entry.size = NORMALIZED_SIZE
        entry.error_message = entry.error_message or labels[entry.file].error_message
    files_without_boxes = [file for file in matcher.unmatched_files if not labels[file].lines]
    sources = _collect_split_sources(layout, files_without_boxes)
    list_files = {split_source.path for split_source in sources}
    for file in matcher.unmatched_files:
        has_people = any(line.class_name in roles for line in labels[file].lines)
        if is_label(file) and file not in list_files:
            matcher.resolve_unmatched(file, has_people=has_people, is_subset=bool(requested_images))
    if classes.needs_labels:
        split_discovery.assign_declared_splits(annotations, sources, layout.search_directories)
    boxes = (
        (entry, line.class_name, _to_person(line, has_track_ids))
        for entry in annotations.entries
        for line in labels[entry.file].lines
    )
    add_people(annotations, boxes, roles)
    return annotations


def _find_external_directories(layout: yolo_layout.YoloLayout) -> list[Path]:
    """Returns the declared image and label directories that lie outside the dataset."""
    if layout.is_subdirectory:
        return []
    directories = []
    for source in layout.split_sources:
        if source.path.is_dir():
            directories.append(source.path)
        elif source.path.is_file():
            lines = split_discovery.read_image_list(source.path)
            prefixes = dict.fromkeys(line.rpartition("/")[0] for line in lines)
            bases = [source.path.parent, *layout.search_directories]
            directories += [yolo_layout.locate_path(prefix or ".", bases) for prefix in prefixes]
    external = [path for path in directories if not path.is_relative_to(layout.directory)]
    names = (label_files.IMAGE_DIRECTORIES, label_files.LABEL_DIRECTORIES)
    if layout.directory.name in label_files.IMAGE_DIRECTORIES and layout.split_sources:
        external.append(layout.directory)
    return [
        path
        for directory in external
        for path in (directory, *label_files.get_mirrored_paths(directory, *names))
    ]


def _collect_split_sources(
    layout: yolo_layout.YoloLayout, other_files: Sequence[Path]
) -> list[SplitSource]:
    """Returns the declared split sources, and lists such as test.txt for any undeclared split."""
    if not layout.uses_undeclared_lists:
        return layout.split_sources
    existing = [source for source in layout.split_sources if source.path.exists()]
    splits = {source.split for source in existing}
    declared_paths = {source.path for source in existing}
    candidates = [
        SplitSource(split_discovery.find_split_in_name(file.stem), file, file)
        for file in other_files
    ]
    undeclared = [
        source
        for source in candidates
        if source.split and source.split not in splits and source.path not in declared_paths
    ]
    return layout.split_sources + [
        source for source in undeclared if split_discovery.read_image_list(source.path)
    ]


def _read_label(file: Path, names: Mapping[int, str]) -> _LabelFile:
    try:
        text = read_text(file)
    except UserError as error:
        return _LabelFile([], str(error))
    except OSError as error:
        return _LabelFile([], f"{file} cannot be read ({error.strerror}); make it readable.")
    lines, error_message = [], ""
    for line_number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                lines.append(_read_line(f"line {line_number}", line.split(), names))
            except ValueError as error:
                error_message = error_message or f"{file}, line {line_number}: {error}."
    return _LabelFile(lines, error_message)


def _read_line(location: str, tokens: Sequence[str], names: Mapping[int, str]) -> _Line:
    tokens = [token.replace(",", ".") for token in tokens]
    try:
        numbers = [float(token) for token in tokens]
        index, x, y, width, height, *extras = numbers
    except ValueError:
        raise ValueError(_LINE_FORMAT_HINT) from None
    has_too_many = len(extras) > 2 or (len(extras) == 2 and not extras[1].is_integer())
    if has_too_many or not index.is_integer() or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{_LINE_FORMAT_HINT}; polygons and keypoints are not read")
    if max(x, y, width, height) > 2:
        raise ValueError("its numbers look like pixels; YOLO's are fractions of the image")
    if names and index not in names:
        raise ValueError(f"class {index:g} has no name; the names end at {max(names)}")
    box = (x - width / 2, y - height / 2, width, height)
    return _Line(location, tokens[0], names.get(int(index), f"{index:g}"), box, tokens[5:])


def _has_track_ids(labels: Mapping[Path, _LabelFile]) -> bool:
    """Returns whether the last number of a six-column line is a track id, and not a confidence."""
    lines = [(file, line) for file, label in labels.items() for line in label.lines]
    sixth_values = [
        (file, line, float(line.extra_tokens[0]))
        for file, line in lines
        if len(line.extra_tokens) == 1
    ]
    fractions = [
        (file, line, value) for file, line, value in sixth_values if not value.is_integer()
    ]
    large_integers = [
        (file, line) for file, line, value in sixth_values if value.is_integer() and value > 1
    ]
    if fractions and large_integers and all(value < 1 for *_, value in fractions):
        file, line, _ = fractions[0]
        other_file, other = large_integers[0]
        raise UserError(
            f"{file}, {line.location} ends in a confidence, and {other_file}, {other.location} in "
            "a track id; use the same columns in every line."
        )
    if fractions or large_integers:
        return not fractions
    # Only 0 and 1 are left. A track has one box in an image, and an id is written like a class.
    tracks = {(file, line.class_name, value) for file, line, value in sixth_values if value >= 0}
    boxes = {
        (file, line.class_name, value, line.box) for file, line, value in sixth_values if value >= 0
    }
    has_decimal_point = any(
        "." in line.extra_tokens[0] and "." not in line.class_token for _, line, _ in sixth_values
    )
    has_seventh = any(len(line.extra_tokens) == 2 for _, line in lines)
    return len(tracks) == len(boxes) and not has_decimal_point and not has_seventh


def _to_person(line: _Line, has_track_ids: bool) -> Person:
    extras = [float(token) for token in line.extra_tokens]
    has_track = len(extras) == 2 or (len(extras) == 1 and has_track_ids)
    track = f"{extras.pop():.0f}" if has_track else None
    return Person(line.location, line.box, id=track, confidence=extras[0] if extras else math.nan)
