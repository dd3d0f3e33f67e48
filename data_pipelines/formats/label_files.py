"""Matches images to the label files that share their name, as in YOLO and Pascal VOC."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from data_pipelines.formats.annotations import Annotations, Entry
from data_pipelines.utils import paths

# A label file is in its image's directory, or in a sibling of that directory.
IMAGE_DIRECTORIES = ("images", "JPEGImages", "Images", "data")
LABEL_DIRECTORIES = ("labels", "Annotations", "annotations", "Labels")
_UNLABELLED_KEY = "images without a label file"


def get_mirrored_paths(
    path: Path, source_names: Sequence[str], target_names: Sequence[str]
) -> Iterator[Path]:
    """Yields the paths that mirror `path`, such as labels/train for images/train.

    The last directory with a name in `source_names` is renamed to each name in `target_names`.
    """
    for name in source_names:
        ancestors = (path, *path.parents)
        directory = next((ancestor for ancestor in ancestors if ancestor.name == name), None)
        if directory is not None and directory.parent != directory:
            # Slices `parts`, as the result of a bucket path's `relative_to` cannot be joined.
            relative_parts = path.parts[len(directory.parts) :]
            yield from (
                directory.with_name(target).joinpath(*relative_parts) for target in target_names
            )


def list_unique_files(directories: Sequence[Path]) -> list[Path]:
    """Returns the files under `directories`, each once."""
    files_by_key: dict[str, Path] = {}
    for directory in directories:
        for file in paths.walk_files(directory) if directory.is_dir() else ():
            files_by_key.setdefault(paths.canonicalize_path(file), file)
    return list(files_by_key.values())


def select_images(directory: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Returns the paths and names of the images of the dataset in `directory`.

    If it holds only labels, the images are those of the sibling image directory.
    """
    if directory.name in LABEL_DIRECTORIES or not any(map(paths.is_image, files)):
        image_directories = get_mirrored_paths(directory, LABEL_DIRECTORIES, IMAGE_DIRECTORIES)
        files = [*files, *list_unique_files(list(image_directories))]
    return {
        file: paths.get_relative_name(directory, file) for file in files if paths.is_image(file)
    }


class LabelFileMatcher:
    """Matches the label files of the dataset in `directory` to the paths of `image_names`.

    For images outside the dataset, labels are looked up under `directory` by the images' names.

    Attributes:
        annotations: Has an entry, initially without people, for each image that has a label file.
        unmatched_files: The label files that belong to none of the images.
    """

    def __init__(
        self, directory: Path, label_files: Sequence[Path], image_names: Mapping[Path, str]
    ) -> None:
        self._directory = directory
        # For each label directory, one of the images whose labels are looked up there.
        self._sample_images: dict[str, Path] = {}
        self._names = image_names
        # The images without a label file, keyed by each searched directory and their file name.
        self._unlabelled: dict[tuple[str, str], Path] = {}
        self._get_label_directories = functools.cache(self._list_label_directories)
        self._get_stems = functools.cache(_list_image_stems)
        exact_index = {(_get_directory_key(file.parent), file.stem): file for file in label_files}
        files = {
            image_path: self._find_label_file(exact_index, image_path, name, [image_path.stem])
            for image_path, name in image_names.items()
        }
        matched = set(files.values())
        normalized_index = {
            (_get_directory_key(file.parent), paths.normalize_filename(file.stem)): file
            for file in label_files
            if file not in matched
        }

        self.annotations = Annotations(directory, [], lists_every_image=False)
        entries_by_file: dict[Path, Entry] = {}
        for image_path, name in image_names.items():
            stem, file_name = map(paths.normalize_filename, (image_path.stem, image_path.name))
            file = files[image_path] or self._find_label_file(
                normalized_index, image_path, name, [stem, file_name]
            )
            if file is None:
                self.annotations.excluded_counts[_UNLABELLED_KEY] += 1
                image_directory, depth = image_path.absolute().parent, name.count("/")
                for label_directory in self._get_label_directories(image_directory, depth):
                    self._unlabelled[label_directory, file_name] = image_path
                continue
            entry = self._add_entry(file, image_path, name)
            target = entries_by_file.setdefault(file, entry)
            if target is not entry:
                error_message = f"{file} may belong to {target.path} or {image_path}; rename one."
                entry.error_message = target.error_message = error_message
        self.unmatched_files = [file for file in label_files if file not in entries_by_file]
        self._matched_stems = {file.stem for file in entries_by_file}

    def resolve_unmatched(
        self, file: Path, stated_name: str = "", *, has_people: bool, is_subset: bool
    ) -> None:
        """Matches `file` by `stated_name`, or else records an error if it has people but no image.

        Args:
            file: One of `unmatched_files`.
            stated_name: The name of its image, if the file states one.
            has_people: Whether the file has any box of a person.
            is_subset: Whether only some images were requested, so that it may belong to another.
        """
        sample_image = self._sample_images.get(_get_directory_key(file.parent))
        stems = self._get_stems(sample_image.parent) if sample_image else set()
        key = (_get_directory_key(file.parent), paths.normalize_filename(stated_name))
        if paths.normalize_filename(file.stem) not in stems and key in self._unlabelled:
            image_path = self._unlabelled.pop(key)
            self.annotations.excluded_counts[_UNLABELLED_KEY] -= 1
            self._add_entry(file, image_path, self._names[image_path])
            return
        if sample_image:
            is_orphan = stems.isdisjoint(map(paths.normalize_filename, (file.stem, stated_name)))
        else:  # a directory of old labels or of detections repeats the current labels' names
            is_current = _is_in_label_directory(self._directory, file)
            is_copy = file.stem in self._matched_stems and not is_current
            is_orphan = not is_subset and not is_copy
        if is_orphan and has_people:
            self._add_orphan(file, sample_image)
        else:
            self.annotations.excluded_counts["label files without an image"] += 1

    def _add_orphan(self, file: Path, sample_image: Path | None) -> None:
        if sample_image is None:
            directories = get_mirrored_paths(file.parent, LABEL_DIRECTORIES, IMAGE_DIRECTORIES)
            image_directory = next((path for path in directories if path.is_dir()), file.parent)
            sample_image = image_directory / "any.jpg"
        image_path = sample_image.with_name(file.stem + sample_image.suffix)
        name = paths.get_relative_name(self._directory, image_path)
        entry = self._add_entry(file, image_path, name)
        entry.error_message = (
            f"{file} has boxes, but {image_path.parent} has no image of that name; "
            "restore the image, or rename or remove the label file."
        )

    def _add_entry(self, file: Path, image_path: Path, name: str) -> Entry:
        entry = Entry(file, image_path, name)
        self.annotations.entries.append(entry)
        return entry

    def _find_label_file(
        self,
        label_files: Mapping[tuple[str, str], Path],
        image_path: Path,
        name: str,
        stems: Sequence[str],
    ) -> Path | None:
        image_directory, depth = image_path.absolute().parent, name.count("/")
        label_directories = self._get_label_directories(image_directory, depth)
        for label_directory in label_directories:
            self._sample_images.setdefault(label_directory, image_path)
        keys = ((directory, stem) for directory in label_directories for stem in stems)
        return next((label_files[key] for key in keys if key in label_files), None)

    def _list_label_directories(self, directory: Path, depth: int) -> list[str]:
        """Returns the candidate label directories for an image `directory`, likeliest first."""
        mirrored = get_mirrored_paths(directory, IMAGE_DIRECTORIES, LABEL_DIRECTORIES)
        label_directories = [*mirrored, directory]
        roots = [self._directory, *(self._directory / name for name in LABEL_DIRECTORIES)]
        for start in range(1, len(directory.parts) - depth + 1):
            label_directories += [root.joinpath(*directory.parts[start:]) for root in roots]
        return [_get_directory_key(label_directory) for label_directory in label_directories]


def _is_in_label_directory(directory: Path, file: Path) -> bool:
    """Returns True for labels/val and val/labels, but not labels_old or runs/predict/labels."""
    outer_names = paths.get_relative_name(directory, file).split("/")[:2]
    return any(name in LABEL_DIRECTORIES for name in outer_names)


def _get_directory_key(directory: Path) -> str:
    return paths.canonicalize_path(directory / "_")


def _list_image_stems(directory: Path) -> set[str]:
    image_paths = filter(paths.is_image, directory.iterdir() if directory.is_dir() else ())
    return {
        paths.normalize_filename(name)
        for image_path in image_paths
        for name in (image_path.stem, image_path.name)
    }
