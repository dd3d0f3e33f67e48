"""Enables JAX's persistent compilation cache, so that only a model's first use compiles it."""

import ctypes
import platform

import jax
from jax.experimental.compilation_cache import compilation_cache

from point_jax.runtime import cache_directory

_MAX_BYTES = 4 * 2**30
_LONG_COMPILATION_SECONDS = 3


def enable_cache() -> None:
    """Enables the cache, unless the user has configured or disabled JAX's cache.

    A multi-process job gets none. Only process 0 would write it, so after a restart on machines
    with separate home directories, the others would compile alone and deadlock.
    """
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        return
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        directory = cache_directory.get_cache_directory("compiled")
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX reads the settings once, at its first compilation


def _release_free_memory(event: str, duration_secs: float, **_: object) -> None:
    """Trims the heap after a long compilation, when glibc would retain about 1 GB of it."""
    is_compilation = event.endswith("backend_compile_duration")
    is_long = is_compilation and duration_secs > _LONG_COMPILATION_SECONDS
    if is_long and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


jax.monitoring.register_event_duration_secs_listener(_release_free_memory)
