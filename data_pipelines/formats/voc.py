"""Reads Pascal VOC, which has an XML file for each image, with box corners in pixels."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

from data_pipelines.errors import UserError
from data_pipelines.formats import coco, label_files, split_discovery
from data_pipelines.formats.annotations import Annotations, Person
from data_pipelines.formats.classes import ClassSelection, add_people
from data_pipelines.formats.split_discovery import SplitSource
from data_pipelines.formats.spreadsheet import parse_number, read_text

_ROOT = re.compile(rb"<annotation[\s>/]")


class _LabelFile(NamedTuple):
    """The content of one XML file. `boxes` has each box's class and person."""

    image_name: str = ""
    size: tuple[float, float] | None = None
    boxes: Sequence[tuple[str, Person]] = ()
    has_important_field: bool = False
    error_message: str = ""


def is_voc(file: Path) -> bool:
    """Returns whether `file` is a Pascal VOC annotation."""
    return file.suffix.lower() == ".xml" and bool(_ROOT.search(file.read_bytes()))


def read_voc(
    source: Path, classes: ClassSelection, requested_images: Mapping[Path, str] | None = None
) -> Annotations:
    """Reads the dataset in `source`, or only the labels of `requested_images`, if given.

    A file belongs to the image of the same name or, if there is none, to the one that it names.
    """
    directory = source.absolute().resolve()
    files = label_files.list_unique_files([directory])
    xml_files = [file for file in files if file.suffix.lower() == ".xml"]
    matcher = label_files.LabelFileMatcher(
        directory, xml_files, requested_images or label_files.select_images(directory, files)
    )
    annotations = matcher.annotations
    labels = {file: _read_label(file, classes.needs_labels) for file in xml_files}
    counts = collections.Counter(name for label in labels.values() for name, _ in label.boxes)
    has_important_field = any(label.has_important_field for label in labels.values())
    roles: dict[str, bool] = {}
    if counts:
        roles = classes.resolve_roles(directory, counts, has_important_field=has_important_field)

    for file in matcher.unmatched_files:
        has_people = any(name in roles for name, _ in labels[file].boxes)
        stated_name = labels[file].image_name
        matcher.resolve_unmatched(
            file, stated_name, has_people=has_people, is_subset=bool(requested_images)
        )
    for entry in annotations.entries:
        entry.size = labels[entry.file].size
        entry.error_message = entry.error_message or labels[entry.file].error_message
    if classes.needs_labels:
        _assign_image_sets(annotations, directory, files)
    boxes = ((entry, *box) for entry in annotations.entries for box in labels[entry.file].boxes)
    add_people(annotations, boxes, roles)
    return annotations


def _assign_image_sets(annotations: Annotations, directory: Path, files: Sequence[Path]) -> None:
    """Assigns the splits of the lists in ImageSets/Main, or elsewhere among `files`."""
    if directory.name in label_files.LABEL_DIRECTORIES:
        files = [*files, *label_files.list_unique_files([directory.parent / "ImageSets"])]
    list_files = [
        file
        for file in files
        if file.suffix == ".txt" and file.parent.name not in ("Layout", "Segmentation", "Action")
    ]
    sources = [
        SplitSource(split_discovery.parse_split_name(file.stem), file, file) for file in list_files
    ]
    train_directories = {source.path.parent for source in sources if source.split == "train"}
    sources = [source for source in sources if source.split] + [
        SplitSource("train", file, file, is_remainder=True)
        for file in list_files
        if file.stem.lower() == "trainval" and file.parent not in train_directories
    ]
    split_discovery.assign_declared_splits(annotations, sources, [directory])


def _read_label(file: Path, needs_labels: bool) -> _LabelFile:
    try:
        root = _parse_xml(file)
    except UserError as error:
        return _LabelFile(error_message=str(error))
    boxes, has_important_field, error_message = [], False, ""
    size = None
    try:
        sides = (_get_number(root, "size/width"), _get_number(root, "size/height"))
        size = sides if all(1 <= side < math.inf for side in sides) else None
    except ValueError as error:
        error_message = f"{file}: {error}."
    for number, element in enumerate(root.findall("object"), 1):
        fields = {child.tag: _get_text(child, ".") for child in element}
        for attribute in element.findall("attributes/attribute"):  # CVAT's custom fields
            fields[_get_text(attribute, "name")] = _get_text(attribute, "value")
        has_important_field |= "important" in fields
        location, name = f"object {number}", _get_text(element, "name")
        try:
            if not name:
                raise ValueError("it has no name; give its class")
            coco_fields = fields | {"bbox": _parse_box(element)}
            boxes.append((name, coco.parse_person(location, coco_fields, needs_labels)))
        except ValueError as error:
            error_message = error_message or f"{file}, {location}: {error}."
    image_name = PureWindowsPath(_get_text(root, "filename")).name
    return _LabelFile(image_name, size, boxes, has_important_field, error_message)


def _parse_xml(file: Path) -> ElementTree.Element:
    try:
        text = read_text(file)
        # Entities need a DOCTYPE. With a NUL, the parser could take the text for UTF-16.
        if "<!DOCTYPE" in text or "\0" in text:
            raise UserError(f"{file} has a DOCTYPE or a NUL, unlike Pascal VOC; remove it.")
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not XML ({error}); export it again.") from None
    except OSError as error:
        raise UserError(f"{file} cannot be read ({error.strerror}); make it readable.") from None
    if root.tag != "annotation":
        raise UserError(
            f"{file} is not Pascal VOC, which starts with <annotation>; export it again."
        )
    return root


def _parse_box(element: ElementTree.Element) -> list[float]:
    corners = [_get_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    if not all(map(math.isfinite, corners)):
        raise ValueError("its bndbox must have the numbers xmin, ymin, xmax and ymax")
    left, top, right, bottom = corners
    return [left, top, right - left, bottom - top]


def _get_text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _get_number(element: ElementTree.Element, path: str) -> float:
    return parse_number(_get_text(element, path), path, decimal_mark=".")
