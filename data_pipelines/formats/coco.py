"""Reads COCO JSON, in the directory layouts of Roboflow, CVAT, Label Studio, FiftyOne and COCO."""

import collections
import json
import math
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from data_pipelines.errors import UserError
from data_pipelines.formats import split_discovery
from data_pipelines.formats.annotations import (
    CROWD_BOXES,
    Annotations,
    Entry,
    Person,
    is_marked_crowd,
)
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.spreadsheet import parse_boolean, read_text
from data_pipelines.utils import paths

PARSE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_PROBED_IMAGE_COUNT = 50

_Box = tuple[Entry, str, str, dict[str, Any]]  # a box's entry, location, class and fields


def is_coco(file: Path) -> bool:
    content = file.read_bytes()
    return all(key in content for key in (b'"images"', b'"annotations"'))


def read_coco(source: Path, files: Sequence[Path], classes: ClassSelection) -> Annotations:
    """Reads COCO files. `source` is their directory, or the file itself if there is only one."""
    annotations = Annotations(source, [])
    boxes: list[_Box] = []
    counts: collections.Counter[str] = collections.Counter()
    for file in files:
        try:
            content = json.loads(read_text(file), parse_float=_parse_number)
            names = {
                str(category["id"]): str(category["name"]).strip()
                for category in content["categories"]
            }
            entries = _create_entries(file, source, content["images"])
            counts.update(dict.fromkeys(names.values(), 0))
            boxes += [
                _parse_box(file, index, fields, entries, names)
                for index, fields in enumerate(content["annotations"])
            ]
        except PARSE_ERRORS as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{file} is not a COCO file with images, annotations and categories ({cause}). "
                "Export it again, as COCO."
            ) from None
        for entry in entries.values():
            entry.is_size_before_rotation = _is_from_label_studio(file, content)
        annotations.entries += entries.values()

    counts.update(name for _, _, name, _ in boxes)
    roles = classes.resolve_roles(
        source, counts, has_important_field=any("important" in fields for *_, fields in boxes)
    )
    for entry, location, name, fields in boxes:
        if name not in roles:
            annotations.excluded_counts[f"boxes of the class {name}"] += 1
        elif is_marked_crowd(fields):  # it may have no bbox
            annotations.excluded_counts[CROWD_BOXES] += 1
        else:
            try:
                person = parse_person(location, fields, classes.needs_labels, roles[name])
                entry.people.append(person)
            except PARSE_ERRORS as error:
                entry.record_error(location, error)
    return annotations


def _is_from_label_studio(file: Path, content: dict[str, Any]) -> bool:
    info = content.get("info")
    contributor = info.get("contributor") if isinstance(info, dict) else None
    return contributor == "Label Studio" or (file.name == "result.json" and not contributor)


def _parse_number(text: str) -> float:
    """Parses an integral number as an int, so that an id written as 7.0 matches the id 7."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _create_entries(file: Path, source: Path, images: Sequence[dict[str, Any]]) -> dict[str, Entry]:
    directory = file.absolute().parent.resolve()
    subset = file.stem.partition("_")[2]  # CVAT and COCO: instances_Train, beside images/Train
    file_names = [image["file_name"] for image in images]
    image_paths = _locate_images(directory, subset or file.stem, file_names)
    root = directory if source == file else source.absolute().resolve()
    entries: dict[str, Entry] = {}
    for image, path in zip(images, image_paths, strict=True):
        size = (float(image.get("width") or 0), float(image.get("height") or 0))
        has_size = all(1 <= side < math.inf for side in size)
        name = paths.get_relative_name(root, path)
        entry = Entry(file, path, name, size=size if has_size else None)
        if entries.setdefault(str(image["id"]), entry) is not entry:
            raise UserError(f"{file} has two images with the id {image['id']}; export it again.")
    split = (
        split_discovery.parse_split_name(file.stem.rpartition("_")[2])
        or split_discovery.find_split_in_name(file.stem)
        or split_discovery.parse_split_name(directory.name)
    )
    split_discovery.assign_splits_by_name(list(entries.values()), root, split)
    return entries


def _locate_images(directory: Path, subset: str, file_names: Sequence[str]) -> list[Path]:
    """Returns the images' paths, under the conventional directory that contains most of them."""
    parent = directory.parent
    bases = (
        directory,
        directory / "images",
        parent / "images" / subset,
        parent / subset,
        parent / "images",
    )
    other_bases = (parent, directory / "data", directory / subset, directory / "images" / subset)
    candidates = [(base, file_names) for base in (*bases, *other_bases)]
    # Label Studio writes the paths of its own server, and copies the images into images/.
    base_names = [PureWindowsPath(name).name for name in file_names]
    if len(set(base_names)) == len(base_names):
        has_foreign_paths = any(PureWindowsPath(name).root or ".." in name for name in file_names)
        position = 0 if has_foreign_paths else len(candidates)
        candidates.insert(position, (directory / "images", base_names))
        candidates.append((directory / "data", base_names))

    def count_existing(candidate: tuple[Path, Sequence[str]]) -> int:
        return sum(
            paths.resolve_relative_path(candidate[0], name).is_file()
            for name in candidate[1][:_PROBED_IMAGE_COUNT]
        )

    base, names = max(candidates, key=count_existing)
    return [paths.resolve_relative_path(base, name) for name in names]


def _parse_box(
    file: Path, index: int, fields: dict[str, Any], entries: dict[str, Entry], names: dict[str, str]
) -> _Box:
    location = f"annotation {fields['id']}" if "id" in fields else f"annotations[{index}]"
    for key, listed in (("image_id", entries), ("category_id", names)):
        if str(fields[key]) not in listed:
            raise UserError(f"{file}, {location}: its {key}, {fields[key]}, is not listed; fix it.")
    entry, name = entries[str(fields["image_id"])], names[str(fields["category_id"])]
    return entry, location, name, fields | (fields.get("attributes") or {})  # CVAT's custom fields


def parse_person(
    location: str, fields: dict[str, Any], needs_labels: bool, important: bool = False
) -> Person:
    """Returns the person that COCO's `fields` describe, who may be `important` by their class."""
    box = fields.get("bbox")
    if not isinstance(box, list) or len(box) != 4 or None in box:
        raise ValueError("its bbox must be four numbers: left, top, width and height")
    if needs_labels:
        important |= parse_boolean(fields.get("important") or "")
    values = (fields.get("yaw"), fields.get("score"))
    yaw, score = (math.nan if value in (None, "") else float(value) for value in values)
    if math.isinf(yaw) or math.isinf(score):
        raise ValueError("its yaw and score must be finite")
    rect = np.array(box, float)
    angle = math.radians(float(fields.get("rotation") or 0))
    if angle:  # CVAT rotates a box about its center; use the enclosing axis-aligned box
        size = abs(math.cos(angle)) * rect[2:] + abs(math.sin(angle)) * rect[:1:-1]
        rect = np.hstack([rect[:2] + (rect[2:] - size) / 2, size])
    person_id = fields.get("track_id", fields.get("id"))
    person_id = None if person_id is None else str(person_id)
    is_crowd = is_marked_crowd(fields)
    return Person(location, rect.tolist(), important, person_id, yaw, score, is_crowd)
