"""Divides a machine's GPUs among the processes of a job.

It needs a private API of JAX, so only a job of several processes imports this module.
"""

import os
import shutil
import socket
import subprocess

import jax
from jax._src.distributed import global_state

_TIMEOUT_MS = 300_000


def partition_gpus() -> None:
    """Divides each machine's NVIDIA GPUs evenly among the job's processes that see them.

    By default, JAX gives a Slurm task one GPU, and any other process all. This runs before any
    device is initialized, so it uses the coordinator's key-value store instead of `all_gather`.
    """
    gpus = _list_visible_gpus()
    client = global_state.client
    assert client is not None
    local_view = repr((socket.gethostname(), gpus))
    client.key_value_set(f"point_jax/gpus/{global_state.process_id}", local_view)
    colocated = [
        process
        for process in range(global_state.num_processes)
        if client.blocking_key_value_get(f"point_jax/gpus/{process}", _TIMEOUT_MS) == local_view
    ]
    if gpus and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        gpu_count = max(len(gpus) // len(colocated), 1)
        first = colocated.index(global_state.process_id) * gpu_count % len(gpus)
        device_ids = ",".join(map(str, range(first, first + gpu_count)))
        jax.config.update("jax_cuda_visible_devices", device_ids)


def _list_visible_gpus() -> list[str]:
    """Returns a name for each GPU that CUDA will show this process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [name for name in visible.split(",") if name]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return [line for line in listing.stdout.splitlines() if line.startswith("GPU ")]
