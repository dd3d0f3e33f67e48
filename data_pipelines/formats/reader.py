"""Detects the format of an annotation file or directory, and calls its reader."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.formats import coco, csvfile, fiftyone, matfile, mot, split_discovery, voc, yolo
from data_pipelines.formats.annotations import CONFLICTING_BOXES, Annotations, Entry
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.clips import CLIPS_FILE
from data_pipelines.utils import paths

SUPPORTED_FORMATS_HINT = f"""\
Give a CSV of boxes, a COCO, YOLO, Pascal VOC or FiftyOne export, or MS or NCAA (see docs/data.md).
{matfile.DOWNLOAD_HINT}"""
_TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_BYTES = 2 * 10**9


def read_annotations(
    path: Path, classes: ClassSelection, requested_images: Mapping[Path, str] | None = None
) -> Annotations:
    """Reads a dataset's annotations, in whichever format they are, without opening its images.

    Args:
        path: An annotation file, or a dataset's directory.
        classes: Which classes are people, and which are important.
        requested_images: If only some images' boxes are needed, their paths and names.
    """
    if path.is_file():
        annotations = _read_file(path, classes, requested_images)
    elif path.is_dir():
        annotations = _read_directory(path, classes, requested_images)
    else:
        raise UserError(f"There is no dataset at {path}.\n{SUPPORTED_FORMATS_HINT}")
    if classes.needs_labels:
        _exclude_videos(annotations)
    first_entries: dict[tuple[str, int | None], Entry] = {}
    for entry in annotations.entries:
        if entry.as_stored:  # the papers' datasets are read as their authors read them
            continue
        if dropped_count := entry.merge_duplicates():
            annotations.excluded_counts["boxes that repeat another exactly"] += dropped_count
        if dropped_count := entry.merge_conflicts():
            annotations.excluded_counts[CONFLICTING_BOXES] += dropped_count
        other = first_entries.setdefault((paths.canonicalize_path(entry.path), entry.frame), entry)
        if other is not entry:
            splits = f", in {other.split} and {entry.split}" if other.split != entry.split else ""
            entry.error_message = other.error_message = (
                f"{path}: {entry.name} is annotated twice{splits}; keep one."
            )
    return annotations


def _exclude_videos(annotations: Annotations) -> None:
    image_entries = [entry for entry in annotations.entries if entry.frame is None]
    if annotations.entries and not image_entries:
        raise UserError(f"{annotations.source} annotates only videos; save their frames as images.")
    annotations.excluded_counts["frames of videos"] += len(annotations.entries) - len(image_entries)
    annotations.entries = image_entries


def _read_table(
    file: Path, classes: ClassSelection, requested_images: Mapping[Path, str] | None
) -> Annotations:
    videos = [path for path in requested_images or () if paths.is_video(path)]
    video = videos[0] if videos and len(requested_images or ()) == 1 else None
    if videos and mot.is_mot(file):
        if video is None:
            raise UserError(f"{file} is in MOT's format, which is for one video; name only that.")
        return mot.read_mot(file, video, classes)
    return csvfile.read_csv(file, [file], classes, video)


def _read_directory(
    path: Path, classes: ClassSelection, requested_images: Mapping[Path, str] | None
) -> Annotations:
    for file in (path / "data" / "annotations.mat", path / "annotations.mat"):
        if file.is_file():
            return matfile.read_mat(file)

    unreadable: list[Path] = []
    files = list(paths.walk_files(path, lambda directory, _: unreadable.append(directory)))
    shallow_files = [file for file in files if path in file.parents[:2]]
    json_files = [file for file in shallow_files if file.suffix.lower() == ".json"]
    exports = [file for file in json_files if coco.is_coco(file)]
    shallow_tables = [
        file
        for file in shallow_files
        if file.suffix.lower() in _TABLE_SUFFIXES and file.name != CLIPS_FILE
    ]
    tables = [file for file in shallow_tables if file.parent == path]
    has_table_per_split = _has_distinct_splits([file.stem for file in tables])
    candidates = [*exports[:1], *(tables[:1] if has_table_per_split else tables)]
    if len(candidates) > 1:
        file_list = " and ".join(str(file) for file in candidates[:3])
        raise UserError(f"{path} holds several annotation files, {file_list}; name one of them.")
    if tables:
        source = path if len(tables) > 1 else tables[0]
        return csvfile.read_csv(source, _check_file_sizes(tables), classes)
    if unreadable:  # such a directory may hold annotations, so traverse again to raise its error
        files = list(paths.walk_files(path))
    if exports:
        return coco.read_coco(path, _check_file_sizes(exports), classes)
    if exports := [file for file in json_files if fiftyone.is_fiftyone(file)]:
        return fiftyone.read_fiftyone(path, _check_file_sizes(exports), classes)
    if not any(map(yolo.has_boxes, files)):
        if any(map(voc.is_voc, files)):
            return voc.read_voc(path, classes, requested_images)
        if _has_distinct_splits([file.parent.name for file in shallow_tables]):
            return csvfile.read_csv(path, _check_file_sizes(shallow_tables), classes)
    if any(map(yolo.is_label, files)):
        return yolo.read_yolo(path, classes, requested_images)
    raise UserError(
        f"There is no dataset at {path}: it holds no annotations.\n{SUPPORTED_FORMATS_HINT}"
    )


def _has_distinct_splits(names: Sequence[str]) -> bool:
    splits = set(map(split_discovery.find_split_in_name, names))
    return bool(names) and len(splits - {""}) == len(names)


def _check_file_sizes(files: Sequence[Path]) -> Sequence[Path]:
    for file in files:
        if file.stat().st_size > _MAX_BYTES:
            raise UserError(f"{file} is over {_MAX_BYTES // 10**9} GB, the limit; split it.")
    return files


def _read_file(
    file: Path, classes: ClassSelection, requested_images: Mapping[Path, str] | None
) -> Annotations:
    files = _check_file_sizes([file])
    match file.suffix.lower():
        case ".mat":
            return matfile.read_mat(file)
        case ".json" if fiftyone.is_fiftyone(file):
            return fiftyone.read_fiftyone(file, files, classes)
        case ".json":
            return coco.read_coco(file, files, classes)
        case ".yaml" | ".yml" | ".data":
            return yolo.read_yolo(file, classes, requested_images)
        case ".csv" | ".tsv" | ".txt":
            return _read_table(file, classes, requested_images)
        case ".xml":
            raise UserError(
                f"Pascal VOC has one file for each image; name the export's directory, not {file}."
            )
    raise UserError(f"{file} is not a .csv, .json, .yaml or .mat file; save a spreadsheet as CSV.")
