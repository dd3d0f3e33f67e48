"""Records the files that an output has written, so that it never replaces any other."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import PhotoError
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_bytes, hash_json


class Source(NamedTuple):
    """The image that a file is derived from, and its file signature."""

    path: Path
    signature: str


class _Provenance(NamedTuple):
    """The origin of a file, as digests that reveal no path.

    Attributes:
        source_key: One of the keys that identify the source image.
        content_key: The digest of everything that determines the file's content.
    """

    source_key: str
    content_key: str


class Manifest:
    """An append-only list of file digests, which several shards may share.

    Attributes:
        file: The list, in the output's directory.
    """

    def __init__(self, directory: Path, flag: str, noun: str) -> None:
        """`flag` is the output's name, and `noun` is what messages call one of its files."""
        self.file = directory / f".{flag}.jsonl"
        self._flag, self._noun = flag, noun
        self._provenances: dict[str, set[_Provenance]] = {}

    def create_file(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        files.append_bytes(self.file, b"\n")  # terminates a truncated last line

    def read_entries(self) -> None:
        for text in self.file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):
                digest, *provenance = json.loads(text)
                self._provenances.setdefault(digest, set()).add(_Provenance(*provenance))

    def is_current(self, file: Path, source: Source, content_key: str, overwrite: bool) -> bool:
        """Returns whether `file` is up to date. Raises `PhotoError` if it must not be replaced."""
        if not file.exists():
            return False
        provenances = self._provenances.get(_hash_content(file.read_bytes()), set())
        if not provenances or paths.is_same_file(file, source.path):
            raise PhotoError(
                f"{file} is an original or an edited {self._noun}, so it was not replaced; move "
                f"it away, or give --{self._flag} another directory."
            )
        if any(provenance.content_key == content_key for provenance in provenances):
            return True
        source_keys = self._compute_source_keys(source)
        if not (overwrite or any(key in source_keys for key, _ in provenances)):
            raise PhotoError(
                f"{file} is the {self._noun} of another image than {source.path}; give "
                f"--{self._flag} another directory, or pass --overwrite."
            )
        return False

    def write_file(self, file: Path, source: Source, content_key: str, content: bytes) -> None:
        digest = _hash_content(content)
        entries = (
            f"{json.dumps([digest, key, content_key])}\n"
            for key in self._compute_source_keys(source)
        )
        # The manifest is written first, so that an interruption leaves no unlisted file.
        files.append_bytes(self.file, "".join(entries).encode())
        files.write_atomically(file, [content])

    def _compute_source_keys(self, source: Source) -> list[str]:
        """Returns digests of which one still identifies the image after an edit or a move."""
        canonical_path = paths.canonicalize_path(source.path)
        keys = [canonical_path, [source.path.name, source.signature]]
        with contextlib.suppress(ValueError):  # on Windows, it is on another drive
            keys.append(os.path.relpath(canonical_path, self.file.parent.resolve()))
        return [hash_json(key) for key in keys]


def _hash_content(content: bytes) -> str:
    return hash_bytes(content, length=24)
