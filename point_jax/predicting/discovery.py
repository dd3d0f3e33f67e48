"""Finds the images and videos that a command names, and partitions them into shards."""

import collections
import logging
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.utils import paths
from point_jax.detectors.annotations import MediaFiles

_LOGGER = logging.getLogger(__name__)


def find_media_files(input_paths: Sequence[Path]) -> tuple[MediaFiles, list[str]]:
    """Returns the media files, and an error message for each directory that cannot be read.

    A file that is named explicitly is included regardless of its suffix.
    """
    errors: list[str] = []

    def record_error(directory: Path, error: OSError) -> None:
        errors.append(f"The directory {directory} cannot be read ({error.strerror or error}).")

    media_files: dict[str, tuple[Path, str]] = {}
    skipped_suffixes: collections.Counter[str] = collections.Counter()
    for path in input_paths:
        if path.is_dir():
            for file in paths.walk_files(path, record_error):
                if paths.is_media_file(file):
                    name = "/".join(file.parts[len(path.parts) :])
                    media_files.setdefault(paths.canonicalize_path(file), (file, name))
                else:
                    skipped_suffixes[file.suffix.lower() or "no suffix"] += 1
        # A missing image or video gets an error prediction instead of raising here.
        elif not (path.exists() or paths.is_media_file(path)):
            raise UserError(f"{path} does not exist; check the path.")
        elif not paths.is_hidden_or_system_file(path):
            media_files.setdefault(paths.canonicalize_path(path), (path, path.name))
    if skipped_suffixes:
        kinds = ", ".join(
            f"{suffix} ({count})" for suffix, count in skipped_suffixes.most_common(5)
        )
        _LOGGER.info(f"Skipped files that are not images or videos by their suffix: {kinds}.")
    return dict(media_files.values()), errors


def find_common_directory(input_paths: Sequence[Path], media_files: MediaFiles) -> Path:
    """Returns the deepest directory that contains all `input_paths`, which may be files."""
    directories = {path.parent if path in media_files else path for path in input_paths}
    return Path(os.path.commonpath([os.path.abspath(str(directory)) for directory in directories]))


def read_signature(path: Path) -> str | None:
    """Returns the file signature of `path`, or None if it is unreachable."""
    try:
        return paths.get_file_signature(path)
    except OSError:
        return None


def parse_shard(shard: str) -> tuple[int, int]:
    """Returns i and n of "i/n". n/n is 0/n, so counting from 0 or 1 covers every image once."""
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", shard)
    if not match or int(match[1]) > int(match[2]):
        raise UserError(f"--shard is {shard!r}; write i/n, such as 0/4 to 3/4.")
    index, count = map(int, match.groups())
    return index % count, count


def select_shard(media_files: MediaFiles, index: int, count: int) -> MediaFiles:
    """Returns one shard, by a hash of each file's name that is stable across machines and runs."""
    return {
        path: name
        for path, name in media_files.items()
        if zlib.crc32(path.name.encode(errors="replace")) % count == index
    }
