"""Describes this process's devices, and chooses the defaults that depend on them."""

import math
import re
from pathlib import Path

import jax

_MIN_BFLOAT16_CAPABILITY = 8  # Ampere
_BYTES_PER_IMAGE = 2**30
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 32


def describe_devices(batch_size: int | None = None) -> str:
    """Describes the devices in use and, given a training `batch_size`, how many it leaves idle."""
    device_count = jax.device_count()
    text = f"Using {device_count} × {jax.devices()[0].device_kind}"
    text += f" in {jax.process_count()} processes." if jax.process_count() > 1 else "."
    if batch_size is None:
        return text
    images_per_device = math.ceil(batch_size / device_count)
    busy_count = math.ceil(batch_size / images_per_device)
    if busy_count < device_count:
        text += (
            f" A batch of {batch_size} images leaves {device_count - busy_count} of the "
            f"{device_count} idle; --config.train.batch_size={images_per_device * device_count} "
            "would use them all."
        )
    return text


def has_cpu_bfloat16() -> bool:
    """Returns whether Linux reports the CPU instructions that XLA needs for fast bfloat16."""
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()


def has_bfloat16(platform: str) -> bool:
    """Returns whether `platform` computes in bfloat16 by default.

    It is False for a CPU, and for NVIDIA GPUs before Ampere, such as a T4 or a V100. A platform
    that this process has no device of is assumed to be recent.
    """
    if platform != "gpu":
        return platform != "cpu"
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    # An AMD GPU's capability is a name, such as "gfx90a".
    versions = (re.match(r"\d+", getattr(gpu, "compute_capability", "")) for gpu in gpus)
    return all(int(major[0]) >= _MIN_BFLOAT16_CAPABILITY for major in versions if major)


def choose_batch_size() -> int:
    """Returns how many images of about 640×448 pixels each device takes at once in inference.

    On a CPU it is 1, since one image's activations stay in the cache.
    """
    if jax.default_backend() == "cpu":
        return 1
    memory_stats = (device.memory_stats() or {} for device in jax.local_devices())
    return fit_batch_size(min(stats.get("bytes_limit", 0) for stats in memory_stats))


def fit_batch_size(memory_bytes: int) -> int:
    """Returns the power of two from 4 to 32 that leaves each image 1 GiB of `memory_bytes`."""
    batch_size = min(max(memory_bytes // _BYTES_PER_IMAGE, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    return 2 ** int(math.log2(batch_size))
