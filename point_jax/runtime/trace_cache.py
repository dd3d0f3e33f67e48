"""Caches traced programs on disk, since JAX's compilation cache does not avoid tracing."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp

from data_pipelines.errors import UserError
from data_pipelines.utils import files
from data_pipelines.utils.hashing import hash_files, hash_json
from point_jax.runtime import cache_directory

_ROOT = Path(__file__).parents[2]


def cache_trace(function: Callable[..., Any], cache_key: str | None) -> Callable[..., Any]:
    """Wraps a function of arrays so that a later process need not trace it again.

    Args:
        function: May use only this package's code, and return only plain tuples and dicts.
        cache_key: Identifies the function and all of its settings. None disables caching.
    """

    def call_cached(*arguments: Any) -> Any:
        is_cached = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
        # After an edit of the source, the loaded code may not match the files.
        if not (cache_key and is_cached) or _hash_source_code() != _SOURCE_DIGEST_AT_IMPORT:
            return function(*arguments)
        arrays, tree = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        flat = jax.jit(lambda *arrays: function(*jax.tree.unflatten(tree, arrays)))
        key = hash_json(
            [cache_key, str(tree), str(shapes), _SOURCE_DIGEST_AT_IMPORT, _describe_environment()]
        )
        program = _load_or_export(key, functools.partial(jax.export.export(flat), *shapes))
        return program.call(*arrays)

    return call_cached


def eval_shape_cached(function: Callable[[], Any], cache_key: str | None) -> Any:
    """Like `jax.eval_shape`, with the trace cached as by `cache_trace`."""

    def make_zeros() -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function))

    return jax.eval_shape(cache_trace(make_zeros, cache_key and f"shapes of {cache_key}"))


def _load_or_export(key: str, export: Callable[[], jax.export.Exported]) -> jax.export.Exported:
    file = cache_directory.get_cache_directory("traced") / key
    with contextlib.suppress(OSError, zlib.error):  # zlib also detects a corrupt file
        program = jax.export.deserialize(bytearray(zlib.decompress(file.read_bytes())))
        file.touch()
        return program
    content = export().serialize()
    with contextlib.suppress(OSError, UserError):  # ranking works without a cache
        cache_directory.prune_cache_directory("traced")
        files.write_atomically(file, [zlib.compress(content)], is_shared=True)
    return jax.export.deserialize(content)  # so that later runs compile an identical program


def _describe_environment() -> str:
    settings = ("jax_enable_x64", "jax_default_matmul_precision")
    values = [getattr(jax.config, setting) for setting in settings]
    return str((jax.__version__, flax.__version__, jax.default_backend(), values))


def _hash_source_code() -> str:
    packages = (_ROOT / "point_jax", _ROOT / "data_pipelines")
    return hash_files(sorted(file for package in packages for file in package.rglob("*.py")))


_SOURCE_DIGEST_AT_IMPORT = _hash_source_code()
