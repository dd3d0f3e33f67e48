"""Paths on a disk or in a bucket: parsing, comparison and directory traversal."""

import contextlib
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast
from urllib.parse import quote, unquote

import fsspec.config
from upath import UPath

from data_pipelines.errors import UserError

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|png|webp|tiff?|hei[cf]|hif|avif|bmp|gif)", re.I)
_VIDEO_SUFFIX = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|m2?ts|ts|mpe?g|3gp|wmv|flv|ogv|mxf)", re.I)
# Marks a directory of images that point_jax generated, which `walk_files` skips.
GENERATED_MARKER = ".point_jax_report"
_BUCKET_PREFIX = "gs://"
_SYSTEM_FILE_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "recycler", "found.000"),
    *("system volume information", "__macosx", "network trash folder", "temporary items"),
    *("lost+found", "#recycle", "#snapshot", "~snapshot", "@eadir", "@sharebin", "@tmp"),
    *("@recycle", "@recently-snapshot", "@__thumb"),
}


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Returns a path object for a local path, or for one such as gs://bucket/directory."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    if not text.startswith(_BUCKET_PREFIX):
        return Path(os.path.expanduser(text))
    # gcsfs would cache listings indefinitely, and miss other processes' writes. This is set for the
    # entire process, since Orbax opens the bucket itself.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, UPath(text))


def is_local(path: Path | str) -> bool:
    """Returns whether `path` is on a disk, and not in a bucket."""
    return not str(path).startswith(_BUCKET_PREFIX)


def resolve_relative_path(directory: Path, text: str) -> Path:
    """Resolves an annotated path, which may be relative to `directory` and use backslashes."""
    text = text.strip().replace("\\", "/")
    if text.startswith(_BUCKET_PREFIX):
        return parse_path(text)
    if not is_local(directory):
        return (directory / text).resolve()
    if not text.isascii() or "%" in text or " " in text:
        variants = _iter_encodings(text)
        text = next((variant for variant in variants if os.path.exists(directory / variant)), text)
    return Path(os.path.normpath(directory / text))


def _iter_encodings(text: str) -> Iterator[str]:
    """Yields the Unicode and percent-encoded forms under which `text` may be stored.

    macOS stores é as two code points, a keyboard types it as one, and a web tool writes %C3%A9.
    """
    for variant in (text, unquote(text, errors="surrogateescape"), quote(text, errors="replace")):
        yield variant
        yield unicodedata.normalize("NFC", variant)
        yield unicodedata.normalize("NFD", variant)


def normalize_filename(name: str) -> str:
    """Normalizes a name's case, Unicode form and percent-encoding, which copying can change."""
    return unicodedata.normalize("NFC", unquote(name, errors="surrogateescape")).casefold()


def escape_surrogates(text: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, so that it can be stored or shown."""
    return text.encode(errors="backslashreplace").decode()


def get_relative_name(directory: Path, path: Path) -> str:
    """Returns `path` relative to `directory`, without any leading `..`.

    The result is therefore a suffix of the file's absolute path.
    """
    parts = Path(os.path.relpath(str(path), str(directory))).parts
    return "/".join(part for part in parts if part != "..")


def canonicalize_path(path: Path) -> str:
    """Returns a key that is equal for all forms of `path`. Two links to one file have two keys."""
    if not is_local(path):
        return unicodedata.normalize("NFC", str(path))
    parent = _resolve_links(str(path.absolute().parent))
    return unicodedata.normalize("NFC", f"{parent}/{path.name}")


def get_file_signature(path: Path) -> str:
    """Returns a file's size and modification time, as a string that changes when the file does."""
    status = path.stat()
    return f"{status.st_size} bytes at {status.st_mtime}"


def make_private_directory(directory: Path) -> None:
    """Creates `directory` if it is missing, and restricts access to its owner."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        with contextlib.suppress(OSError):  # it belongs to another user, or is read-only
            directory.chmod(0o700)


def is_hidden_or_system_file(path: Path) -> bool:
    """Returns whether `path` is hidden or a system file, such as `._photo.jpg` or `Thumbs.db`."""
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_FILE_NAMES


def is_image(path: Path) -> bool:
    return bool(_IMAGE_SUFFIX.fullmatch(path.suffix))


def is_video(path: Path) -> bool:
    return bool(_VIDEO_SUFFIX.fullmatch(path.suffix))


def is_media_file(path: Path) -> bool:
    return is_image(path) or is_video(path)


def is_same_file(path: Path, other: Path) -> bool:
    """Returns whether both paths refer to one existing local file, as a link and its target do."""
    return all(is_local(file) and file.exists() for file in (path, other)) and path.samefile(other)


def walk_files(
    directory: Path, on_error: Callable[[Path, OSError], None] | None = None
) -> Iterator[Path]:
    """Yields the files under `directory` in order, following links and skipping system files.

    Args:
        directory: The root of the traversal.
        on_error: Is called with each directory that cannot be read, after which the traversal
            continues.

    Raises:
        UserError: A directory cannot be read, and there is no `on_error`.
    """
    return _walk_directory(directory, on_error or _raise_directory_error, ())


def _walk_directory(
    directory: Path, on_error: Callable[[Path, OSError], None], ancestors: tuple[Path, ...]
) -> Iterator[Path]:
    try:
        resolved = directory.resolve()
        if resolved in ancestors or (ancestors and (directory / GENERATED_MARKER).exists()):
            return
        listing = sorted(directory.iterdir(), key=str)
        children = [path for path in listing if not is_hidden_or_system_file(path)]
    except OSError as error:
        on_error(directory, error)
        return
    for path in children:
        try:
            # In a bucket, a name with an image suffix is assumed to be a file, to save a request.
            is_directory = (is_local(path) or not is_image(path)) and path.is_dir()
        except OSError as error:  # for example, a link into a directory without read permission
            on_error(path, error)
            continue
        if is_directory:
            yield from _walk_directory(path, on_error, (*ancestors, resolved))
        else:
            yield path


def _raise_directory_error(directory: Path, error: OSError) -> None:
    raise UserError(
        f"The directory {directory} cannot be read ({error.strerror or error}); "
        "make it readable, or move it away."
    )


_resolve_links = functools.lru_cache(maxsize=1024)(os.path.realpath)
