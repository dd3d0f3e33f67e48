"""Reads the boxes of one video in MOTChallenge's format, which most trackers can write."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Annotations, Entry, Person
from data_pipelines.formats.classes import ClassSelection, add_people
from data_pipelines.formats.spreadsheet import read_text

_ROW = re.compile(r'["\s]*\d[\d\s",;.+\-eE]*')
_EXPECTED_COLUMNS = "frame, id, left, top, width, height and, if known, confidence"
_GROUND_TRUTH_COLUMNS = 9  # in such a file, the seventh column is 0 for a box to ignore
_CLASS_COLUMNS = (8, 9)  # with ten columns, the last three are a position in the world
_GROUND_TRUTH_PEOPLE = ("1", "2", "7")  # pedestrian, person on a vehicle, static person


def is_mot(file: Path) -> bool:
    """Returns whether `file` starts with a row of numbers instead of a header."""
    return bool(_ROW.fullmatch(read_text(file).strip().partition("\n")[0]))


def _parse_row(row: str) -> list[float]:
    """Parses a row of numbers. Between semicolons or tabs, a comma is a decimal mark."""
    row = row.replace('"', "").strip(" \t,;")
    if re.search("[;\t]", row):
        return [float(cell.replace(",", ".")) for cell in re.split("[;\t]", row)]
    return [float(cell) for cell in re.split(r" *, *| +", row)]


def read_mot(file: Path, video: Path, classes: ClassSelection) -> Annotations:
    """Returns an entry for each frame that has a box."""
    entries: dict[int, Entry] = {}
    boxes: list[tuple[Entry, str, Person]] = []
    names, is_ground_truth = _read_class_names(file), True
    column_count = 0
    for number, text in enumerate(read_text(file).splitlines(), 1):
        if not text.strip(" \t,;"):
            continue
        try:
            values = _parse_row(text)
            frame, track, left, top, width, height, *rest = values
            if frame < 1 or not (frame.is_integer() and track.is_integer()):
                raise ValueError
        except ValueError:
            raise UserError(
                f"{file}, line {number}: write {_EXPECTED_COLUMNS}, with frames counted from 1."
            ) from None
        column_count = column_count or len(values)
        if len(values) != column_count:
            raise UserError(
                f"{file}, line {number}: it has {len(values)} values, and the first line has "
                f"{column_count}. Give every line the same columns, without thousands separators."
            )
        index = int(frame) - 1
        entry = entries.setdefault(index, Entry(file, video, video.name, frame=index))
        has_flag = len(values) == _GROUND_TRUTH_COLUMNS
        if has_flag and rest[0] == 0:
            continue
        is_ground_truth &= has_flag and rest[0] == 1 and rest[1] >= 1 and 0 <= rest[2] <= 1
        class_id = f"{rest[1]:g}" if len(values) in _CLASS_COLUMNS and rest[1] >= 0 else ""
        track_id = None if track < 0 else str(int(track))
        confidence = rest[0] if rest and rest[0] != -1 else np.nan
        box = [left, top, width, height]
        person = Person(f"line {number}", box, id=track_id, confidence=confidence)
        boxes.append((entry, names.get(class_id, class_id), person))
    annotations = Annotations(
        file, list(entries.values()), lists_every_image=False, has_every_frame=True
    )
    class_names = [name for _, name, _ in boxes if name]
    people = _select_people(file, class_names, classes, is_ground_truth and not names)
    add_people(annotations, boxes, dict.fromkeys([*people, ""], False))
    return annotations


def _read_class_names(file: Path) -> dict[str, str]:
    """Returns the names by class id, from the labels.txt that CVAT writes beside gt.txt."""
    labels = file.with_name("labels.txt")
    if file.name != "gt.txt" or not labels.is_file():
        return {}
    lines = read_text(labels).splitlines()
    return {str(class_id): name.strip() for class_id, name in enumerate(lines, 1)}


def _select_people(
    file: Path, class_names: Sequence[str], classes: ClassSelection, has_mot_classes: bool
) -> Sequence[str]:
    counts = collections.Counter(class_names)
    if classes.people and not counts:
        raise UserError(f"{file} has no class column; leave out --person_classes.")
    if not classes.people and len(counts) <= 1:
        return list(counts)
    if not classes.people and has_mot_classes:
        return _GROUND_TRUTH_PEOPLE
    return list(classes.resolve_roles(file, counts))
