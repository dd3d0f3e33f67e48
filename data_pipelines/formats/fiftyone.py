"""Reads FiftyOne's own format for detections: labels.json, beside data/ or a manifest."""

import collections
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.formats import coco, split_discovery
from data_pipelines.formats.annotations import NORMALIZED_SIZE, Annotations, Entry, Person
from data_pipelines.formats.classes import ClassSelection, add_people
from data_pipelines.formats.spreadsheet import read_text
from data_pipelines.utils import paths


def is_fiftyone(file: Path) -> bool:
    """Returns whether a JSON file is in this format. FiftyOne's COCO export has the same name."""
    content = file.read_bytes()
    return b'"labels"' in content and b'"bounding_box"' in content and b'"images"' not in content


def read_fiftyone(source: Path, files: Sequence[Path], classes: ClassSelection) -> Annotations:
    """Reads one export, or one for each split, in which case `source` is their directory."""
    annotations = Annotations(source, [])
    root = (source.absolute().parent if source in files else source.absolute()).resolve()
    boxes: list[tuple[Entry, str, Person]] = []
    counts: collections.Counter[str] = collections.Counter()
    has_important_field = False
    for file in files:
        data_directory = file.absolute().parent.resolve() / "data"
        image_paths = _index_images(data_directory)
        try:
            content = json.loads(read_text(file))
            image_paths |= _read_manifest(data_directory.with_suffix(".json"))
            names = [str(name) for name in content.get("classes") or ()]
            counts.update(dict.fromkeys(names, 0))
            for key, detections in content["labels"].items():
                path = image_paths.get(key) or _locate_image(key, data_directory, image_paths)
                entry = Entry(file, path, paths.get_relative_name(root, path), size=NORMALIZED_SIZE)
                entry.split = split_discovery.parse_split_name(data_directory.parent.name)
                annotations.entries.append(entry)
                for number, detection in enumerate(detections or (), 1):
                    fields = _to_coco_fields(detection)
                    has_important_field |= "important" in fields
                    name = _get_class_name(detection["label"], names)
                    location = f"box {number} of {key}"
                    try:
                        person = coco.parse_person(location, fields, classes.needs_labels)
                        boxes.append((entry, name, person))
                    except coco.PARSE_ERRORS as error:
                        entry.record_error(location, error)
        except (*coco.PARSE_ERRORS, IndexError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{file} is not a FiftyOne file of detections ({cause}). Export it again, as COCO."
            ) from None
    counts.update(name for _, name, _ in boxes)
    roles = classes.resolve_roles(source, counts, has_important_field=has_important_field)
    add_people(annotations, boxes, roles)
    return annotations


def _index_images(data_directory: Path) -> dict[str, Path]:
    """Returns the images by their paths within `data_directory`, with and without the suffix."""
    files = paths.walk_files(data_directory) if data_directory.is_dir() else ()
    return {
        paths.get_relative_name(data_directory, variant): file
        for file in filter(paths.is_image, files)
        for variant in (file.with_suffix(""), file)
    }


def _get_class_name(label: object, names: Sequence[str]) -> str:
    """Returns `label`, or the one of `names` that it is the index of."""
    index = re.fullmatch(r"(\d+)(\.0)?", str(label))
    return names[int(index[1])] if names and index and label not in names else str(label)


def _read_manifest(file: Path) -> dict[str, Path]:
    """Returns the paths that `export_media="manifest"` lists instead of copying the images."""
    manifest = json.loads(read_text(file)) if file.is_file() else {}
    return {key: paths.resolve_relative_path(file.parent, path) for key, path in manifest.items()}


def _locate_image(key: str, data_directory: Path, image_paths: Mapping[str, Path]) -> Path:
    """Finds an image whose key is a full path, as in an export with `abs_paths=True`."""
    key = key.replace("\\", "/")
    if not paths.is_image(Path(key)):
        return paths.resolve_relative_path(data_directory, f"{key}.jpg")
    # The export's own copy comes first, since the export may have been moved.
    exported_path = image_paths.get(key.rpartition("/data/")[2])
    path = exported_path or paths.resolve_relative_path(data_directory, key)
    return path if path.exists() else image_paths.get(path.name, path)


def _to_coco_fields(detection: dict[str, Any]) -> dict[str, Any]:
    fields = detection | (detection.get("attributes") or {})
    return fields | {"bbox": detection.get("bounding_box"), "score": detection.get("confidence")}
