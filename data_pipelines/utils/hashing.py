"""Truncated SHA-256 digests. Models, runs and outputs store them, so they must stay stable."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

_DEFAULT_LENGTH = 16  # hexadecimal digits


def hash_chunks(chunks: Iterable[bytes], length: int = _DEFAULT_LENGTH) -> str:
    """Returns the first `length` hexadecimal digits of the digest of the concatenated chunks."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:length]


def hash_bytes(content: bytes, length: int = _DEFAULT_LENGTH) -> str:
    return hash_chunks([content], length)


def hash_json(value: object, length: int = _DEFAULT_LENGTH) -> str:
    return hash_bytes(json.dumps(value).encode(), length)


def hash_repr(value: object) -> str:
    return hash_bytes(repr(value).encode())


def hash_files(files: Iterable[Path]) -> str:
    return hash_chunks(file.read_bytes() for file in files)
