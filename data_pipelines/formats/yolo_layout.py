"""Reads a YOLO dataset's description: data.yaml, or Darknet's obj.data, names and lists."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import yaml

from data_pipelines.errors import UserError
from data_pipelines.formats import split_discovery
from data_pipelines.formats.split_discovery import SplitSource
from data_pipelines.formats.spreadsheet import read_text
from data_pipelines.utils import paths

_YAML_NAMES = ("data.yaml", "dataset.yaml", "data.yml", "dataset.yml")
_CLASS_FILE_NAMES = ("classes.txt", "obj.names")


@dataclasses.dataclass
class YoloLayout:
    """The description of the dataset in `directory`.

    Attributes:
        class_names: The names by class id. Without any, classes are named by their ids.
        split_sources: The declared splits.
        search_directories: The directories that declared paths may be relative to.
        uses_undeclared_lists: Whether to use lists such as train.txt that no file refers to.
        is_subdirectory: Whether `directory` is only a part of the described dataset.
    """

    directory: Path
    class_names: dict[int, str] = dataclasses.field(default_factory=dict)
    split_sources: list[SplitSource] = dataclasses.field(default_factory=list)
    search_directories: list[Path] = dataclasses.field(default_factory=list)
    uses_undeclared_lists: bool = True
    is_subdirectory: bool = False


def read_layout(source: Path) -> YoloLayout:
    """Reads the layout of a dataset, or of the one that the directory `source` is a part of."""
    if source.is_file():
        is_darknet = source.suffix.lower() == ".data"
        return _read_darknet_data(source) if is_darknet else _read_yaml(source)
    is_subdirectory = source.name == "labels" or source.name.startswith("obj_")
    split = split_discovery.parse_split_name(source.name)
    ancestors = source.parents[:2] if is_subdirectory or split else ()
    for directory in (source, source / "labels", *ancestors):
        if layout := _find_layout(directory):
            is_ancestor = directory in ancestors
            return dataclasses.replace(layout, directory=source, is_subdirectory=is_ancestor)
    return YoloLayout(source, search_directories=[source])


def _find_layout(directory: Path) -> YoloLayout | None:
    if not directory.is_dir():
        return None
    files = [
        file for file in sorted(directory.iterdir()) if not paths.is_hidden_or_system_file(file)
    ]
    yaml_files = [directory / name for name in _YAML_NAMES if directory / name in files]
    yaml_files = yaml_files or [file for file in files if _is_dataset_yaml(file)]
    if len(yaml_files) > 1 and yaml_files[0].name not in _YAML_NAMES:
        raise UserError(
            f"{directory} holds both {yaml_files[0].name} and {yaml_files[1].name}; name one."
        )
    if yaml_files:
        return _read_yaml(yaml_files[0], user_directory=directory)
    data_file = next((file for file in files if file.suffix == ".data"), None)
    class_files = [directory / name for name in _CLASS_FILE_NAMES if directory / name in files]
    if data_file:
        layout = _read_darknet_data(data_file)
    elif class_files:
        layout = YoloLayout(directory, search_directories=[directory])
    else:
        return None
    if class_files and not layout.class_names:
        layout.class_names = _read_names(class_files[0])
    return layout


def _is_dataset_yaml(file: Path) -> bool:
    is_yaml = file.suffix.lower() in (".yaml", ".yml")
    lines = file.read_bytes().splitlines() if is_yaml else ()
    return any(line.startswith((b"names:", b"nc:")) for line in lines)


def _read_yaml(file: Path, user_directory: Path | None = None) -> YoloLayout:
    """Reads a dataset's YAML file.

    `user_directory` is the directory that the user named. It may be a copy of the one at the file's
    `path:`.
    """
    try:
        # This loader parses a class named `no` or `007` as a string.
        content = yaml.load(read_text(file), yaml.BaseLoader)
        has_only_count = "names" not in content and int(content["nc"]) > 0
        listed_names = [] if has_only_count else content["names"]
        numbered = (
            enumerate(listed_names) if isinstance(listed_names, list) else listed_names.items()
        )
        names = {int(index): name.strip() for index, name in numbered}
        root = paths.resolve_relative_path(file.parent, content.get("path", "."))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{file}, line {mark.line + 1}" if mark else file
        raise UserError(f"{location} is not YAML; fix it, and indent with spaces.") from None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"{file} needs `names:` with the list of classes, or `nc:`; fix it."
        ) from None
    if not root.is_dir():  # the path is often another machine's
        search_directories = [file.parent, file.parent / root.name]
        layout = YoloLayout(file.parent, names, search_directories=search_directories)
    elif user_directory and not root.is_relative_to(user_directory):
        layout = YoloLayout(root, names, search_directories=[file.parent, root])
    else:
        layout = YoloLayout(root, names, search_directories=[root, file.parent])
    for key, value in content.items():
        if split := split_discovery.parse_split_name(key.strip()):
            for declared_path in value if isinstance(value, list) else [value]:
                if not isinstance(declared_path, str):
                    raise UserError(f"{file}: `{key}:` must be a path, or a list of paths; fix it.")
                if declared_path not in ("", "null", "~", "None"):
                    path = locate_path(declared_path, layout.search_directories)
                    layout.split_sources.append(SplitSource(split, path, file))
    layout.uses_undeclared_lists = not layout.split_sources
    return layout


def _read_darknet_data(file: Path) -> YoloLayout:
    layout = YoloLayout(file.parent, search_directories=[file.parent])
    for line in read_text(file).splitlines():
        key, _, declared_path = (text.strip() for text in line.partition("="))
        if not declared_path:
            continue
        if split := split_discovery.parse_split_name(key):
            path = locate_path(declared_path, layout.search_directories)
            layout.split_sources.append(SplitSource(split, path, file))
        elif key == "names" and locate_path(declared_path, layout.search_directories).is_file():
            layout.class_names = _read_names(locate_path(declared_path, layout.search_directories))
    return layout


def _read_names(file: Path) -> dict[int, str]:
    return dict(enumerate(map(str.strip, read_text(file).strip().splitlines())))


def locate_path(declared_path: str, search_directories: Sequence[Path]) -> Path:
    """Resolves `declared_path` under the first of `search_directories` in which it exists.

    Leading components are dropped if necessary: Roboflow starts a path with an extra `..`, Darknet
    with `data`, and other tools with the directories of the machine that wrote it.
    """
    names = declared_path.strip().replace("\\", "/").rstrip("/").split("/")
    suffixes = ["/".join(names[start:]) for start in range(1, len(names))]
    # A missing test/images must not become the directory of all images.
    if len(names) > 1 and names[-1] == "images" and split_discovery.find_split_in_name(names[-2]):
        suffixes.pop()
    variants = [declared_path, *suffixes]
    if names[0] == "..":
        variants = [*suffixes[:1], declared_path, *suffixes[1:]]
    candidates = (
        paths.resolve_relative_path(directory, variant)
        for variant in variants
        for directory in search_directories
    )
    return next(
        (candidate for candidate in candidates if candidate.exists()),
        paths.resolve_relative_path(search_directories[0], declared_path),
    )
