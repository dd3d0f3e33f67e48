"""Chooses how many worker processes make training batches."""

import re
import shutil
import sys
from pathlib import Path

MAX_WORKERS = 16
_RESERVED_CORES = 2  # for the training loop and the transfers to the devices
_SHARED_MEMORY = Path("/dev/shm")
_BATCHES_PER_WORKER = 3  # being written, queued, and being copied out
_MAIN_GUARD = re.compile(rb"""__name__\s*==\s*["']__main__["']""")


def choose_worker_count(batch_bytes: int, process_count: int = 1) -> int:
    """Returns the number of worker processes that this machine allows, or 0 for threads.

    Args:
        batch_bytes: The size of one batch. Workers pass batches through shared memory, of which
            a container may have only 64 MB.
        process_count: How many processes of the job share this process's cores.
    """
    import joblib  # late, as only accelerators need it; it honors affinity and cgroup quotas

    if not _can_import_main():
        return 0
    limits = [MAX_WORKERS, joblib.cpu_count() // process_count - _RESERVED_CORES]
    if _SHARED_MEMORY.is_dir():
        free_bytes = shutil.disk_usage(_SHARED_MEMORY).free // process_count
        limits.append(free_bytes // (_BATCHES_PER_WORKER * batch_bytes))
    worker_count = min(limits)
    return worker_count if worker_count > 1 else 0  # one process is no faster than threads


def _can_import_main() -> bool:
    """Returns False for a script without a `__main__` guard, which each worker would run again."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script is None:
        return True
    return Path(script).is_file() and bool(_MAIN_GUARD.search(Path(script).read_bytes()))
