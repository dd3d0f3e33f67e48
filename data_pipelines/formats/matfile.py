"""Reads the MS and NCAA datasets from their `annotations.mat`."""

import dataclasses
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.boxes import MAX_PEOPLE, BoxKind
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Annotations, Entry, Person
from data_pipelines.formats.clips import ClipIndex
from data_pipelines.records import SPLITS

DOWNLOAD_HINT = """\
MS and NCAA are for academic use, and are downloaded by hand from the links at
https://github.com/YorkQiu/PeopleRelationNetwork. The layout expected is
  DIR/data/annotations.mat
  DIR/images/{train,val,test}/*.jpg   (NCAA: DIR/Images/...)
Pass the directory with --config.data.path=DIR (to evaluate: --data=DIR)."""


@dataclasses.dataclass(frozen=True)
class MatLayout:
    """The differences between the MS and NCAA files."""

    box_kind: BoxKind
    people_field: str
    image_directory: str
    rect_is_centered: bool


LAYOUTS = (
    MatLayout("face", people_field="face", image_directory="images", rect_is_centered=True),
    MatLayout("body", people_field="player", image_directory="Images", rect_is_centered=False),
)


def _get_dataset_root(file: Path) -> Path:
    """Returns the directory that holds the images and `clips.csv`."""
    directory = file.absolute().parent
    return directory.parent if directory.name == "data" else directory


def read_mat(file: Path) -> Annotations:
    """Reads every split of the file. Its fields determine whether the layout is MS or NCAA."""
    import scipy.io  # late, as it would slow the start of every command

    stream = io.BytesIO(file.read_bytes())
    try:
        content = scipy.io.loadmat(stream, simplify_cells=True, variable_names=SPLITS)
    except Exception as error:  # SciPy raises a dozen kinds on corrupt files
        raise UserError(
            f"{file} cannot be read as a MATLAB file ({error}). Download it again or, "
            "if you made it, save it with -v7."
        ) from None
    structs = {split: _flatten_structs(content.get(split)) for split in SPLITS}
    fields = {field for entries in structs.values() for entry in entries for field in entry}
    layout = next((layout for layout in LAYOUTS if layout.people_field in fields), None)
    if layout is None:
        raise UserError(
            f"{file} is not in the MS or NCAA layout: it needs struct arrays train, val and "
            "test, with a field Face or player."
        )
    clips = ClipIndex(_get_dataset_root(file))
    annotations = Annotations(file, [], layout.box_kind, has_classes=False)
    for split, entries in structs.items():
        directory = _find_split_directory(_get_dataset_root(file), layout.image_directory, split)
        for number, struct in enumerate(entries, 1):
            try:
                entry = _parse_entry(file, directory, struct, layout, split, clips)
                annotations.entries.append(entry)
            except KeyError as error:
                raise UserError(f"{file}: {split}({number}) needs the field {error}.") from None
            except (ValueError, TypeError) as error:
                raise UserError(f"{file}: fix {split}({number}): {error}.") from None
    return annotations


def _find_split_directory(root: Path, image_directory: str, split: str) -> Path:
    """Returns the directory of a split's images, in any letter case, as MS and NCAA differ."""
    casings = (str, str.lower, str.capitalize, str.upper)
    directories = [
        root / first(image_directory) / second(split) for first in casings for second in casings
    ]
    return next((directory for directory in directories if directory.is_dir()), directories[0])


def _parse_size(struct: Mapping[str, Any]) -> tuple[float, float] | None:
    """Returns the annotated width and height, with NaN for a missing one, or None if both are."""
    sides = [_to_float_array(struct.get(field, ())) for field in ("width", "height")]
    if any(side.size > 1 or not (np.isfinite(side) & (side > 0)).all() for side in sides):
        raise ValueError("its width and height must each be one positive number")
    width, height = (side.item() if side.size else np.nan for side in sides)
    return (width, height) if any(side.size for side in sides) else None


def _parse_entry(
    file: Path,
    directory: Path,
    struct: Mapping[str, Any],
    layout: MatLayout,
    split: str,
    clips: ClipIndex,
) -> Entry:
    file_name = str(struct["name"]).strip()
    name = f"{layout.image_directory}/{split}/{file_name}"
    people = _flatten_structs(struct[layout.people_field])
    if len(people) > MAX_PEOPLE:
        raise ValueError(f"it has {len(people)} people, and the limit is {MAX_PEOPLE}")

    path = directory / file_name.lstrip("/")
    entry = Entry(file, path, name, size=_parse_size(struct), as_stored=True)
    for number, person in enumerate(people, 1):
        rect = _to_float_array(person["rect"])
        if rect.size not in (0, 4):
            raise ValueError(f"a rect must have 4 numbers, not {rect.size}")
        corner, extent = (rect[:2], rect[2:]) if rect.size else np.zeros((2, 2))
        corner = corner - extent / 2 if layout.rect_is_centered else corner
        important = bool(np.nan_to_num(_to_float_array(person["label"])).any())
        entry.people.append(Person(f"person {number}", [*corner, *extent], important))

    # The event is stored with each person. The image takes that of the important person.
    order = sorted(range(len(people)), key=lambda index: not entry.people[index].important)
    events = (
        f"{label:g}"
        for index in order
        for label in _to_float_array(people[index].get("eventlabel", ()))
    )
    entry.split = split
    entry.event = next(events, "")
    entry.group = clips.get_clip(split, file_name)
    return entry


def _flatten_structs(value: Any) -> list[dict[str, Any]]:
    """Flattens a MATLAB struct array of any shape into dictionaries with lower-case keys."""
    if hasattr(value, "_fieldnames"):  # SciPy's mat_struct
        value = {field: getattr(value, field) for field in value._fieldnames}
    if isinstance(value, dict):
        return [{field.lower(): item for field, item in value.items()}]
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [struct for item in value for struct in _flatten_structs(item)]
    return []


def _to_float_array(value: Any) -> np.ndarray:
    """Returns a flat float64 array, as MATLAB stores small numbers in types that overflow."""
    return np.asarray(value, np.float64).ravel()
