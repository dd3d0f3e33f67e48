"""Finds the splits that a dataset declares, by file names, directory names or image lists."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Annotations, Entry
from data_pipelines.formats.spreadsheet import read_text
from data_pipelines.utils import paths

_SPLIT_NAMES = {
    "train": "train(ing)?",
    "val": "val(id|idation)?|dev",
    "test": "test(ing)?|hold-?out",
}
# Words that may accompany a split's name, as in train_labels. A name with any other word, such as
# first_test_match, declares no split.
_NEUTRAL_WORD = re.compile(
    r"\d*|(label|annotation|instance|image|img|photo|set|split|list|face)s?"
    r"|boxes|people|data|dataset|obj|coco",
    re.I,
)
_SPLIT_DIRECTORY_NAMES = ("train", "Train", "val", "Val", "valid", "validation", "test", "Test")
_OUTER_DIRECTORY_DEPTH = 2  # enough for test/images


class SplitSource(NamedTuple):
    """A directory of images, or a list of images, at `path`, that `file` assigns to `split`.

    A list that `is_remainder`, such as VOC's trainval, covers only the images in no other list.
    """

    split: str
    path: Path
    file: Path
    is_remainder: bool = False


def parse_split_name(word: str) -> str:
    """Returns the split that a word such as `valid` or `train2017` names, or "" if none."""
    for split, names in _SPLIT_NAMES.items():
        if re.fullmatch(rf"({names})\d*", word, re.I):
            return split
    return ""


def find_split_in_name(name: str) -> str:
    """Returns the split that a name such as `train_labels` gives, or "" if none."""
    words = [word for word in re.split(r"[-_. ]", name) if not _NEUTRAL_WORD.fullmatch(word)]
    return parse_split_name("-".join(words))


def assign_splits_by_directory(
    entries: Sequence[Entry], directory_names: Sequence[tuple[str, ...]]
) -> None:
    """Assigns each entry the split of the outermost of its `directory_names` that names one.

    A name such as test_photos counts only if there is another, such as train_photos.
    """
    splits = {names: _find_first_split(find_split_in_name, names) for names in set(directory_names)}
    if len(set(splits.values()) - {""}) < 2:
        splits = {names: _find_first_split(_parse_directory_name, names) for names in splits}
    for entry, names in zip(entries, directory_names, strict=True):
        entry.split = splits[names]


def assign_splits_by_name(entries: Sequence[Entry], root: Path, file_split: str) -> None:
    """Assigns `file_split` to all entries or, if it is empty, the split of each one's directory.

    A directory that is not below `root` counts only if a sibling names another split, so that
    storing a dataset in /tmp/test declares nothing.
    """
    if file_split:
        for entry in entries:
            entry.split = file_split
        return
    has_sibling_split = functools.cache(_has_sibling_split)

    @functools.cache
    def get_directory_names(directory: Path) -> tuple[str, ...]:
        inner_names = directory.parts[len(root.parts) :] if directory.is_relative_to(root) else ()
        ancestors = [directory, *directory.parents][len(inner_names) :]
        outer_directories = filter(has_sibling_split, ancestors[:_OUTER_DIRECTORY_DEPTH])
        return (*inner_names, *(ancestor.name for ancestor in outer_directories))

    directory_names = [get_directory_names(entry.path.parent) for entry in entries]
    assign_splits_by_directory(entries, directory_names)


def _find_first_split(parse: Callable[[str], str], names: Iterable[str]) -> str:
    return next(filter(None, map(parse, names)), "")


def _parse_directory_name(directory: str) -> str:
    # CVAT names a split's directory obj_<split>_data.
    return parse_split_name(directory.removeprefix("obj_").removesuffix("_data"))


def _has_sibling_split(directory: Path) -> bool:
    split = parse_split_name(directory.name)
    others = [name for name in _SPLIT_DIRECTORY_NAMES if parse_split_name(name) != split]
    return bool(split) and any(directory.with_name(name).is_dir() for name in others)


def read_image_list(file: Path) -> list[str]:
    """Returns the image paths in a list such as train.txt, unresolved."""
    lines = (line.strip().replace("\\", "/") for line in read_text(file).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def assign_declared_splits(
    annotations: Annotations, sources: Sequence[SplitSource], search_directories: Sequence[Path]
) -> None:
    """Assigns the splits of `sources`, and excludes the images that are in none of them.

    Without sources, directory names determine the splits. With them, a directory name counts only
    for a split that no source declares, since older exports do not list their test directory.

    Args:
        annotations: Its entries are named by their paths within the dataset.
        sources: If two contain an image, the more specific one takes precedence.
        search_directories: The directories that a list's paths may be relative to, besides the
            list's own.
    """
    directory_names = [tuple(entry.name.split("/")[:-1]) for entry in annotations.entries]
    assign_splits_by_directory(annotations.entries, directory_names)
    if not sources:
        return
    sources = _deduplicate_sources(sources)
    image_index = _ImageIndex(annotations.entries)
    listed_splits: dict[int, set[str]] = collections.defaultdict(set)
    directories = {
        str(source.path.resolve()): source.split for source in sources if source.path.is_dir()
    }
    unresolved = [source for source in sources if not source.path.exists()]
    for source in sorted(sources, key=lambda source: source.is_remainder):
        if source.path.is_file():
            lines = read_image_list(source.path)
            matches = [
                entry
                for line in lines
                for entry in image_index.find_entries(line, source.path, search_directories)
            ]
            for entry in matches:
                if not (source.is_remainder and listed_splits[id(entry)]):
                    listed_splits[id(entry)].add(source.split)
            if lines and not matches:
                unresolved.append(source)

    declared_splits = {source.split for source in sources if source not in unresolved}
    splits_by_directory = {
        directory: _find_enclosing_split(directory, directories)
        for directory in {entry.path.parent for entry in annotations.entries}
    }
    retained = []
    for entry in annotations.entries:
        splits = sorted(listed_splits[id(entry)])
        if len(splits) > 1:
            entry.error_message = (
                f"{annotations.source}: {entry.name} is listed in {' and '.join(splits)}; keep one."
            )
        inferred_split = "" if entry.split in declared_splits else entry.split
        directory_split = splits_by_directory[entry.path.parent]
        entry.split = splits[0] if splits else directory_split or inferred_split
        if entry.split:
            retained.append(entry)
        elif unresolved:  # not an error by itself: Roboflow declares splits without images
            raise UserError(
                f"{unresolved[0].file} puts the {unresolved[0].split} split at "
                f"{unresolved[0].path}, which leads to no annotated image, and {entry.name} is in "
                "no split; fix the path."
            )
    unlisted_count = len(annotations.entries) - len(retained)
    annotations.excluded_counts["images that no split lists"] += unlisted_count
    annotations.entries = retained


def _deduplicate_sources(sources: Sequence[SplitSource]) -> list[SplitSource]:
    """Retains one source for each path.

    Tools require a val split, so users often repeat their train or test directory for it.
    """

    def get_precedence(source: SplitSource) -> tuple[bool, bool, bool]:
        names = [source.path.stem, source.path.parent.name]
        matches_name = source.split == _find_first_split(find_split_in_name, names)
        return source.split == "train", matches_name, source.split == "test"

    by_path = {source.path.resolve(): source for source in sorted(sources, key=get_precedence)}
    return list(by_path.values())


def _find_enclosing_split(directory: Path, declared_splits: dict[str, str]) -> str:
    ancestors = (str(ancestor.resolve()) for ancestor in (directory, *directory.parents))
    return next((declared_splits[path] for path in ancestors if path in declared_splits), "")


class _ImageIndex:
    """Finds the entry that a line of a list refers to, even if the list is from another machine."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._by_path: dict[str, list[Entry]] = collections.defaultdict(list)
        self._by_suffix: dict[tuple[str, ...], list[Entry]] = collections.defaultdict(list)
        for entry in entries:
            self._by_path[paths.canonicalize_path(entry.path.with_suffix(""))].append(entry)
            for suffix in _list_path_suffixes(str(entry.path.with_suffix(""))):
                self._by_suffix[suffix].append(entry)

    def find_entries(
        self, line: str, file: Path, search_directories: Sequence[Path]
    ) -> list[Entry]:
        stem = line.rpartition(".")[0] if paths.is_image(Path(line)) else line
        candidates = [
            paths.resolve_relative_path(directory, stem)
            for directory in (file.parent, *search_directories)
        ]
        for candidate in candidates:
            if entries := self._by_path.get(paths.canonicalize_path(candidate)):
                return entries
        for suffix in _list_path_suffixes(stem):
            drops_directory = len(suffix) == 1 and "/" in stem
            if drops_directory and any(candidate.parent.is_dir() for candidate in candidates):
                break  # its directory exists, so an image of that name elsewhere is a different one
            entries = self._by_suffix.get(suffix, [])
            if len(entries) > 1:  # train.txt may give bare names, of images in train/
                split = find_split_in_name(file.stem)
                entries = [entry for entry in entries if entry.split == split] or entries
            if len(entries) > 1:
                raise UserError(
                    f"{file}: {line} may be {entries[0].name} or {entries[1].name}; give its path."
                )
            if entries:
                return entries
        return []


def _list_path_suffixes(path: str) -> list[tuple[str, ...]]:
    """Returns every suffix of `path` as a tuple of components, the longest first."""
    names = tuple(paths.normalize_filename(path).split("/"))
    return [names[start:] for start in range(len(names))]
