"""File output. An interrupted write leaves either the old content or the new, never a mixture."""

import contextlib
import errno
import io
import itertools
import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from PIL import Image

from data_pipelines.errors import UserError
from data_pipelines.utils import bucket_lock, paths


def resolve_output_path(name: str | Path) -> Path:
    """Parses an output path, and resolves it if it is a symbolic link."""
    path = paths.parse_path(name)
    if not paths.is_local(path):
        return path
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UserError(
                f"{path} contains a cycle of symbolic links; remove the link, or name another path."
            ) from None
    return path.resolve() if path.is_symlink() else path


def resolve_local_output_path(name: str, flag: str) -> Path:
    """Calls `resolve_output_path`, and raises `UserError` if the value of `flag` is in a bucket."""
    path = resolve_output_path(name)
    if not paths.is_local(path):
        raise UserError(
            f"--{flag} is {name}, but it is written incrementally, so it must be on a disk. Copy "
            "it afterwards."
        )
    return path


def archive_files(files: Iterable[Path], archive_directory: Path) -> Path:
    """Moves `files` into a new numbered subdirectory of `archive_directory`, and returns it."""
    numbered = (archive_directory / str(number) for number in itertools.count(1))
    target = next(directory for directory in numbered if not directory.exists())
    for file in files:
        if paths.is_local(target):
            target.mkdir(parents=True, exist_ok=True)
            file.rename(target / file.name)
        else:
            file.rename(target / file.name, recursive=True)  # type: ignore[call-arg]
    return target


@contextlib.contextmanager
def reserve_temporary_path(file: Path, *, is_shared: bool = False) -> Iterator[Path]:
    """Yields a hidden path beside `file`, and deletes whatever is there on exit.

    With `is_shared`, the path is unique, as other processes may be writing `file` too.
    """
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex if is_shared else 'partial'}")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def replace_atomically(file: Path, *, is_shared: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `file` if the block succeeds."""
    with reserve_temporary_path(file, is_shared=is_shared) as temporary:
        yield temporary
        temporary.replace(file)


def write_atomically(file: Path, parts: Iterable[bytes], *, is_shared: bool = False) -> None:
    """Replaces `file`, on a disk or in a bucket, with the concatenation of `parts`."""
    if not paths.is_local(file):  # uploads are atomic already
        file.write_bytes(b"".join(parts))
        return
    try:
        with replace_atomically(file, is_shared=is_shared) as path, path.open("wb") as stream:
            stream.writelines(parts)
    except OSError as error:
        raise make_write_error(file, error) from None


def write_text(file: Path, text: str) -> None:
    write_atomically(file, [text.encode(errors="replace")])


def write_image(file: Path, image: Image.Image) -> None:
    image.save(content := io.BytesIO(), Image.registered_extensions()[file.suffix])
    write_atomically(file, [content.getvalue()])


def write_json(file: Path, content: Any) -> None:
    write_text(file, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(file: Path) -> Any:
    """Returns the parsed content of `file`, or None if it is missing or is not JSON."""
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def append_bytes(file: Path, content: bytes) -> None:
    try:
        with file.open("ab") as stream:
            stream.write(content)
    except OSError as error:
        raise make_write_error(file, error) from None


def make_write_error(file: Path, error: OSError) -> UserError:
    return UserError(
        f"{file} cannot be written: {error.strerror or error}. Earlier saves are intact; fix the "
        "cause, and run the same command again."
    )


@contextlib.contextmanager
def acquire_lock(lock: Path, resource: Path) -> Iterator[None]:
    """Holds the file `lock`. Raises `UserError`, naming `resource`, if a live process holds it."""
    with contextlib.ExitStack() as stack:
        try:
            if paths.is_local(lock):
                lock.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(lock, timeout=0))
            else:
                stack.enter_context(bucket_lock.hold_lock(lock))
        except (filelock.Timeout, bucket_lock.LockHeldError):
            raise UserError(
                f"Another process is writing {resource}; wait for it, or name another."
            ) from None
        yield
