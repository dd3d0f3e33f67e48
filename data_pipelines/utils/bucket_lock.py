"""A lock in a storage bucket, implemented as an object that its holder rewrites as a heartbeat."""

import contextlib
import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_LOGGER = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
_MISSED_HEARTBEATS = 6  # after which the holder is considered dead


class LockHeldError(Exception):
    """A live process holds the lock."""


@contextlib.contextmanager
def hold_lock(lock: Path) -> Iterator[None]:
    """Holds `lock`, and takes it over if its heartbeat has stopped. No clocks are compared.

    Raises:
        LockHeldError: A live process holds the lock.
    """
    token = uuid.uuid4().hex
    if (content := _read_lock(lock)) is not None:
        _LOGGER.info(f"Waiting to see whether the process that wrote {lock} is alive.")
        for _ in range(_MISSED_HEARTBEATS):
            time.sleep(HEARTBEAT_SECONDS)
            if (latest := _read_lock(lock)) not in (content, None):
                raise LockHeldError
            if latest is None:
                break
    lock.write_text(token)
    time.sleep(HEARTBEAT_SECONDS / 2)  # of processes that start together, the last writer wins
    if _read_lock(lock) != token:
        raise LockHeldError
    stop = threading.Event()
    thread = threading.Thread(target=_renew_lock, args=(lock, token, stop), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        with contextlib.suppress(OSError):
            lock.unlink()


def _renew_lock(lock: Path, token: str, stop: threading.Event) -> None:
    for count in itertools.count():
        if stop.wait(HEARTBEAT_SECONDS):
            return
        with contextlib.suppress(Exception):  # storage client errors; the next heartbeat retries
            if not (_read_lock(lock) or token).startswith(token):
                _LOGGER.error(f"Another process has taken over {lock}.")
                os._exit(1)  # an orderly exit would write a checkpoint
            lock.write_text(f"{token} {count}")


def _read_lock(lock: Path) -> str | None:
    try:
        return lock.read_text()
    except FileNotFoundError:
        return None
