"""Reads the CSV of boxes, which has a row for each person."""

import collections
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.formats import split_discovery
from data_pipelines.formats.annotations import (
    CROWD_KEYS,
    Annotations,
    Entry,
    Person,
    is_marked_crowd,
)
from data_pipelines.formats.classes import ClassSelection, add_people
from data_pipelines.formats.column_aliases import BOX_COLUMNS, has_corners, rename_columns
from data_pipelines.formats.spreadsheet import (
    Table,
    parse_boolean,
    parse_number,
    read_table,
    unescape_cell,
)
from data_pipelines.utils import paths

_SIZE_COLUMNS = ("image_width", "image_height")
_NUMERIC_COLUMNS = (*BOX_COLUMNS, *_SIZE_COLUMNS, "yaw", "confidence")
_OTHER_SPLIT_COLUMNS = ("subset", "set", "partition")
_LABEL_COLUMNS = ("important", "split", "group", "event", *_OTHER_SPLIT_COLUMNS)
_CLASS_COLUMNS = (
    *("class_name", "class", "category_name", "label", "category"),
    *("class_id", "category_id", "cls"),
)

_VIDEO_COLUMNS = ("video", "clip")
_REVIEWED_COLUMN = "reviewed"

_Box = tuple[Entry, str, Person]  # a box's entry, class and person


def read_csv(
    source: Path, files: Sequence[Path], classes: ClassSelection, video: Path | None = None
) -> Annotations:
    """Reads one table, or one for each split, in which case `source` is their directory.

    Unless `classes.needs_labels`, the columns that only training needs are ignored. A table of the
    frames of one `video` need not name it.
    """
    annotations = Annotations(source, [], lists_every_image=False, has_classes=False)
    root = (source.absolute().parent if source in files else source.absolute()).resolve()
    optional = (
        "image",
        "frame",
        "id",
        "error",
        _REVIEWED_COLUMN,
        *(_VIDEO_COLUMNS if video else ()),
        *_NUMERIC_COLUMNS,
        *_CLASS_COLUMNS,
        *CROWD_KEYS,
        *(_LABEL_COLUMNS if classes.needs_labels else ()),
    )
    classified_boxes: list[_Box] = []
    class_column = ""
    for file in files:
        required = ("frame" if video else "image", *BOX_COLUMNS)
        table = read_table(file, required, optional, rename_columns)
        if video and "image" not in table.columns:
            _fill_video_column(file, table, video)
        column = _find_class_column(table)
        _check_columns(file, table, classes, has_classes=bool(column))
        entries, boxes = _read_rows(file, root, table, column)
        annotations.entries += entries
        annotations.has_important_column |= "important" in table.header
        annotations.is_reviewed |= _REVIEWED_COLUMN in table.columns
        if column:
            class_column = column
            classified_boxes += boxes
        else:
            add_people(annotations, boxes, {"": False})
    if class_column:
        annotations.has_classes = True
        counts = collections.Counter(name for _, name, _ in classified_boxes if name)
        roles = classes.resolve_roles(
            source,
            counts,
            has_important_field=annotations.has_important_column,
            column=class_column,
        )
        for entry, name, person in classified_boxes:
            if not name and len(roles) < len(counts):
                cause = f"its {class_column} is empty; say what the box holds"
                entry.record_error(person.location, cause)
        add_people(annotations, classified_boxes, roles | {"": False})
    return annotations


def _fill_video_column(file: Path, table: Table, video: Path) -> None:
    """Sets every row's `image` to `video`, after dropping any rows of other videos."""
    for column in _VIDEO_COLUMNS:
        names = table.get_distinct_values(column)
        if len(names) > 1:
            matching_names = {name for name in names if Path(name).name in (video.name, video.stem)}
            if len(matching_names) != 1:
                raise UserError(
                    f"The column `{column}` of {file} has several values, and not exactly one is "
                    f"{video.name}. Add a column `image` with each row's video."
                )
            table.rows[:] = [
                (number, row) for number, row in table.rows if row[column] in matching_names
            ]
    for _, row in table.rows:
        row["image"] = str(video.absolute())


def _find_class_column(table: Table) -> str:
    """Returns the first class column that holds names or, if none does, the first with numbers."""
    cells = {column: table.get_distinct_values(column) for column in _CLASS_COLUMNS}
    nonempty_columns = [column for column in _CLASS_COLUMNS if cells[column]]
    name_columns = [
        column for column in nonempty_columns if not all(map(str.isdigit, cells[column]))
    ]
    return next(iter(name_columns + nonempty_columns), "")


def _find_split_column(table: Table) -> str:
    """Returns `split`, or a column such as `subset` if it holds nothing but names of splits."""
    for column in ("split", *_OTHER_SPLIT_COLUMNS):
        cells = table.get_distinct_values(column)
        if cells and (column == "split" or all(map(split_discovery.parse_split_name, cells))):
            return column
    return ""


def _check_columns(file: Path, table: Table, classes: ClassSelection, has_classes: bool) -> None:
    is_marked = "important" in table.columns or (has_classes and classes.important)
    if classes.needs_labels and not is_marked:
        raise UserError(f"{file} has no column `important`; add it, with 1 or 0 for each person.")
    if classes.people and not classes.needs_labels and not has_classes:
        raise UserError(
            f"Each row of {file} is a person, as it has no column `class`; "
            "add one, or leave out --person_classes."
        )
    if len(set(_SIZE_COLUMNS) & set(table.columns)) == 1:
        raise UserError(
            f"{file} has only one of {' and '.join(_SIZE_COLUMNS)}; give both, or neither."
        )


def _find_image_root(file: Path, table: Table) -> Path:
    """Returns the directory that a table's paths are relative to, which is normally its own.

    A browser saves the review page's labels in its download directory. Such a table has a column
    `reviewed`, and its paths are relative to the working directory.
    """
    table_directory = file.absolute().parent.resolve()
    if _REVIEWED_COLUMN not in table.columns:
        return table_directory
    image_cells = table.get_distinct_values("image")

    def find_existing_images(directory: Path) -> set[Path]:
        image_paths = (paths.resolve_relative_path(directory, cell) for cell in image_cells)
        return {path for path in image_paths if path.exists()}

    from_table, from_cwd = map(find_existing_images, (table_directory, Path.cwd()))
    if len(from_table) == len(from_cwd) and from_table != from_cwd:
        raise UserError(
            f"The paths of {file} fit both {min(from_table - from_cwd)} and "
            f"{min(from_cwd - from_table)}. Move the file to the directory in which predict was "
            "run, and run this command there."
        )
    return Path.cwd() if len(from_cwd) > len(from_table) else table_directory


def _read_rows(
    file: Path, root: Path, table: Table, class_column: str
) -> tuple[list[Entry], list[_Box]]:
    parse = functools.partial(parse_number, decimal_mark=table.infer_decimal_mark(_NUMERIC_COLUMNS))
    directory = _find_image_root(file, table)
    if directory != file.absolute().parent.resolve():
        root = directory
    split_column = _find_split_column(table)
    uses_corners = has_corners(table.header)
    entries_by_key: dict[tuple[str, int | None], Entry] = {}
    boxes: list[_Box] = []

    @functools.cache
    def resolve_path(cell: str) -> tuple[Path, str, str]:
        path = paths.resolve_relative_path(directory, cell)
        return path, paths.get_relative_name(root, path), paths.canonicalize_path(path)

    def get_entry(row: dict[str, str], location: str) -> Entry:
        path, name, key = resolve_path(row["image"])
        frame = _parse_frame_index(row, f"{file}, {location}") if paths.is_video(path) else None
        if (key, frame) not in entries_by_key:
            entries_by_key[key, frame] = Entry(file, path, name, frame=frame)
        return entries_by_key[key, frame]

    for row_number, row in table.rows:
        location = f"row {row_number}"
        if not row["image"] or "\0" in row["image"]:
            raise UserError(
                f"{file}, {location}: it names no image; give each row its image's path."
            )
        if row.get("error") and not any(row[column] for column in BOX_COLUMNS):
            continue  # `predict` could not read this image
        entry = get_entry(row, location)
        try:
            person = _read_row(entry, location, row | {"split": row.get(split_column, "")}, parse)
        except ValueError as error:
            entry.record_error(location, error)
        else:
            if person and uses_corners:
                left, top, right, bottom = person.left_top_width_height
                rect = [left, top, right - left, bottom - top]
                person = person._replace(left_top_width_height=rect)
            if person and uses_corners and person.id == "-1":  # not tracked yet
                person = person._replace(id=None)
            if person:
                boxes.append((entry, row.get(class_column, ""), person))
    entries = list(entries_by_key.values())
    if not split_column:
        file_split = split_discovery.find_split_in_name(file.stem)
        split_discovery.assign_splits_by_name(entries, root, file_split)
    return entries, boxes


def _parse_frame_index(row: dict[str, str], location: str) -> int:
    match = re.fullmatch(r"([0-9]+)([.,]0{1,2})?", row.get("frame", ""))
    if not match:
        raise UserError(
            f"{location}: a video's row needs a non-negative integer in a column `frame`, but has "
            f"{row.get('frame', '')!r}."
        )
    return int(match[1])


def _read_row(
    entry: Entry, location: str, row: dict[str, str], parse: Callable[[str, str], float]
) -> Person | None:
    """Stores the row's image-level fields in `entry`, and returns its person, if it has one."""
    values = {column: parse(row.get(column, ""), column) for column in _NUMERIC_COLUMNS}
    if infinite := [column for column in _NUMERIC_COLUMNS if math.isinf(values[column])]:
        raise ValueError(f"{infinite[0]} is infinite; write a finite number")
    size = (values["image_width"], values["image_height"])
    has_size = any(row.get(column) for column in _SIZE_COLUMNS)
    if has_size and not (size[0] >= 1 and size[1] >= 1):
        raise ValueError("image_width and image_height must both be numbers of pixels")
    split = split_discovery.parse_split_name(row.get("split", ""))
    if row.get("split") and not split:
        raise ValueError(f"split is {row['split']!r}; write train, val or test")

    group = " ".join(row.get("group", "").split())
    for field, value in {"split": split, "group": group, "size": size if has_size else ()}.items():
        if not value:
            continue
        previous = getattr(entry, field)
        if previous and previous != value:
            raise ValueError(f"{entry.name} has two {field}s, {previous} and {value}; keep one")
        setattr(entry, field, value)
    important = parse_boolean(row.get("important", ""))
    event = row.get("event")
    if event and (important or not entry.event):  # the important person's event takes precedence
        entry.event = event
    if not important and not any(row[column] for column in BOX_COLUMNS):
        return None
    box = [values[column] for column in BOX_COLUMNS]
    person_id = unescape_cell(row.get("id", "")) or None
    yaw, confidence = values["yaw"], values["confidence"]
    return Person(location, box, important, person_id, yaw, confidence, is_marked_crowd(row))
