"""The directory of point_jax's caches. Anything in it may be deleted at any time."""

import contextlib
import os
import time
from pathlib import Path

from data_pipelines.utils import paths

_EXPIRY_SECONDS = 30 * 24 * 3600


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "point_jax" / name


def prune_cache_directory(name: str) -> Path:
    """Deletes the files of the cache `name` that are unused for 30 days. Returns its directory."""
    directory = get_cache_directory(name)
    paths.make_private_directory(directory)  # features and predictions describe private images
    for file in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process may be doing the same
            if time.time() - file.stat().st_mtime > _EXPIRY_SECONDS:
                file.unlink()
    return directory
