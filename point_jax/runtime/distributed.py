"""Joins several processes into one job, and exchanges small values between them."""

import contextlib
import importlib.util
import json
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from data_pipelines.errors import UserError
from point_jax.runtime import addresses

HEARTBEAT_SECONDS = 30  # the others exit after a process is silent for this long


def initialize_job(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Joins the job that the arguments name or, without them, that of a TPU pod or Slurm step.

    With `process_count` set to 1, it joins no job, even on a pod or under Slurm.
    """
    if process_count == 1:
        return
    is_given = [value is not None for value in (coordinator, process_count, process_id)]
    if any(is_given) and not (all(is_given) and 0 <= (process_id or 0) < (process_count or 0)):
        raise UserError("Give --coordinator, --processes and --process_id, which counts from 0.")
    if not (coordinator or is_job_detected()):
        return
    if not coordinator and _is_slurm_step():
        coordinator, process_count, process_id = addresses.read_slurm_job()
    # The service has no password, so it listens only on the interface that the job uses.
    is_coordinator = coordinator is not None and process_id == 0
    bind_address = addresses.choose_bind_address(str(coordinator)) if is_coordinator else None
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_id,
        cluster_detection_method="deactivate" if coordinator else None,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=bind_address,
    )
    from point_jax.runtime.gpu_sharing import partition_gpus  # late, as it imports a private API

    partition_gpus()
    all_gather(None)  # connect now, as connecting has a shorter timeout than later exchanges


def is_job_detected() -> bool:
    """Returns whether this is a TPU machine or a Slurm step with several tasks.

    JAX's own detection is used only in those cases, because elsewhere it raises or waits.
    """
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    on_tpu = bool(chips) and importlib.util.find_spec("libtpu") is not None
    return on_tpu or _is_slurm_step()


def _is_slurm_step() -> bool:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def get_process_count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def get_process_index() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def count_colocated_processes() -> int:
    """Returns how many processes run on this one's cores, itself included. All must call it."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    location = [socket.gethostname(), cores]
    return all_gather(location).count(location)


def is_leader() -> bool:
    """Returns whether this is process 0, which alone writes logs, results and checkpoints."""
    return get_process_index() == 0


def all_gather(value: Any) -> list[Any]:
    """Returns every process's JSON `value`, by process index.

    It blocks until all have called it.
    """
    if get_process_count() == 1:
        return [value]
    content = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(content)))
    # Every new size is compiled, so pad to a power of 4.
    padded_length = 4 ** max(int(lengths.max()).bit_length() // 2 + 1, 5)
    rows = multihost_utils.process_allgather(np.pad(content, (0, padded_length - len(content))))
    return [json.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Ends the block with a barrier. A `UserError` or `OSError` in one process is raised in all."""
    try:
        yield
    except (UserError, OSError) as error:
        all_gather(str(error))
        raise
    messages = [message for message in all_gather(None) if message]
    if messages:
        raise UserError(messages[0])
