"""Serializes predictions as a CSV, which spreadsheets, --boxes and training can all read."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from data_pipelines.formats.spreadsheet import FORMULA_PREFIX, escape_cell
from data_pipelines.utils import paths
from point_jax.predicting.sanitizing import remove_directories
from point_jax.predicting.schema import Prediction, get_crop_boxes, get_main_people

Row = dict[str, Any]

_REQUIRED_COLUMNS = ("image", "x", "y", "width", "height", "important", "score", "rank")
_SIDES = ("left", "top", "right", "bottom")
_FOCAL_COLUMNS = ("focal_x", "focal_y")
_FACE_COLUMNS = tuple(f"face_{side}" for side in _SIDES)
_OPTIONAL_COLUMNS = (
    *("frame", "time", "shot", "clarity", "id", "confidence", "yaw", "image_width", "image_height"),
    *(*(f"crop_{side}" for side in _SIDES), "error", *_FOCAL_COLUMNS, *_FACE_COLUMNS, "overridden"),
    "speaking",
)
# Characters that a cell cannot hold, or that a reader would strip or treat as a separator.
_UNSAFE_PATH_CHARACTER = re.compile(r"[\x00-\x1f\\\udc80-\udcff]|\s$")


def serialize_csv(
    read_results: Callable[[], Iterable[tuple[Path, Prediction]]], directory: Path
) -> Iterator[bytes]:
    """Yields the CSV, with a row for each person and paths that are relative to `directory`."""
    directory = directory.resolve()
    roots = (directory, Path.cwd())

    def iter_rows() -> Iterator[Row]:
        for image_path, prediction in read_results():
            is_under_root = any(map(image_path.is_relative_to, roots))
            is_relative = is_under_root or has_relative_path(prediction)
            if "error" in prediction:
                prediction["error"] = remove_directories(
                    prediction["error"], image_path, image_path.name
                )
            cell = format_path_cell(image_path, directory, is_relative)
            yield from _iter_prediction_rows(cell, prediction)

    used_keys = {column: None for row in iter_rows() for column in row}
    optional_columns = (column for column in _OPTIONAL_COLUMNS if column in used_keys)
    # The remaining keys are the sides of named crops.
    columns = list(dict.fromkeys([*_REQUIRED_COLUMNS, *optional_columns, *used_keys]))
    yield f"{','.join(columns)}\n".encode("utf-8-sig")  # Excel needs the byte-order mark
    for row in iter_rows():
        text = io.StringIO()
        # Quoting protects a semicolon in a name, in locales where that is the separator.
        writer = csv.DictWriter(text, columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(row)
        yield text.getvalue().encode()


def has_relative_path(prediction: Prediction) -> bool:
    """Returns whether the user named the prediction's file by a relative path."""
    return not Path(prediction["image"]).is_absolute()


def format_path_cell(image_path: Path, directory: Path, relative: bool) -> str:
    """Returns an image's path for a CSV in `directory`, whose links have been resolved."""
    path = str(image_path)
    if paths.is_local(image_path) and relative:
        with contextlib.suppress(ValueError):  # on Windows, it is on another drive
            path = os.path.relpath(path, directory)
    path = path.replace(os.sep, "/")
    path = _UNSAFE_PATH_CHARACTER.sub(lambda match: quote(os.fsencode(match[0])), path)
    return f"./{path}" if FORMULA_PREFIX.match(path) or path[0].isspace() else path


def _iter_prediction_rows(image: str, prediction: Mapping[str, Any]) -> Iterator[Row]:
    """Yields a row per person, or one row without a box if there are none or there is an error."""
    image_fields: Row = {"image": image}
    if "error" in prediction:
        yield image_fields | {"error": escape_cell(prediction["error"])}
        return
    image_fields |= {"image_width": prediction["width"], "image_height": prediction["height"]}
    image_fields |= {key: prediction[key] for key in _OPTIONAL_COLUMNS if key in prediction}
    image_fields |= dict(zip(_FOCAL_COLUMNS, prediction.get("focal_point", ()), strict=False))
    for name, box in get_crop_boxes(prediction).items():
        prefix = f"crop_{name}" if name else "crop"
        image_fields |= {f"{prefix}_{side}": value for side, value in zip(_SIDES, box, strict=True)}
    if prediction.get("overridden"):
        image_fields["overridden"] = 1
    main_ranks = {person["rank"] for person in get_main_people(cast(Any, prediction))}
    if not prediction["people"]:
        yield image_fields
    columns = (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)
    for person in prediction["people"]:
        left, top, right, bottom = person["box"]
        row = {
            key: value for key, value in person.items() if key in columns and key != "overridden"
        }
        row |= dict(zip(_FACE_COLUMNS, person.get("face", ()), strict=False))
        row |= {"x": left, "y": top, "width": round(right - left, 3)}
        row |= {"height": round(bottom - top, 3), "important": int(person["rank"] in main_ranks)}
        if "id" in person:
            row["id"] = escape_cell(person["id"])
        yield image_fields | row
