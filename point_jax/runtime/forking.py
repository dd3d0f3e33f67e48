"""Prevents the use of JAX in a forked process, which lacks JAX's threads and would hang."""

import os

from data_pipelines.errors import UserError

_owner_pid: int | None = None


def check_not_forked() -> None:
    """Marks this process as using JAX. Raises `UserError` if it was forked from one that did."""
    global _owner_pid
    _owner_pid = _owner_pid or os.getpid()
    if _owner_pid != os.getpid():
        raise UserError(
            f"Process {os.getpid()} was forked from process {_owner_pid} after that had loaded a "
            "model, and JAX does not work after a fork. Call point_jax.load only in each worker "
            '(gunicorn without --preload), use multiprocessing\'s "spawn" start method, or share '
            "one ranker among threads."
        )
