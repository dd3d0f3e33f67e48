"""Tests that traced programs are cached on disk without changing their results."""

import jax
import numpy as np
import pytest

from point_jax.runtime import cache_directory, trace_cache


@pytest.fixture
def trace_probe(monkeypatch, tmp_path):
    """A function that runs a new cached function, and returns whether it was traced."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def is_traced(name, x=(1, 2)):
        trace_calls = []

        def scale_by_two(arrays):
            trace_calls.append(True)
            return {"y": 2 * arrays["x"]}

        result = jax.jit(trace_cache.cache_trace(scale_by_two, name))({"x": np.float32(x)})
        np.testing.assert_array_equal(result["y"], np.multiply(2, x))
        return bool(trace_calls)

    return is_traced


def test_trace_cache_traces_once_per_name_and_shape(trace_probe):
    assert [trace_probe("a"), trace_probe("a"), trace_probe("b"), trace_probe("a", (1, 2, 3))] == [
        True,
        False,
        True,
        True,
    ]


def test_trace_cache_skips_function_without_name(trace_probe):
    assert [trace_probe(None), trace_probe(None)] == [True, True]


def test_trace_cache_is_invalidated_by_source_edit(trace_probe, monkeypatch):
    trace_probe("a")
    monkeypatch.setattr(trace_cache, "_hash_source_code", lambda: "edited")
    # The process that detected the edit caches nothing.
    assert [trace_probe("a"), trace_probe("a")] == [
        True,
        True,
    ]
    monkeypatch.setattr(trace_cache, "_SOURCE_DIGEST_AT_IMPORT", "edited")
    assert [trace_probe("a"), trace_probe("a")] == [True, False]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-9],
        lambda content: b"",
        lambda content: content[:40] + content[:39:-1],
    ],
)
def test_trace_cache_replaces_corrupt_entry(trace_probe, corrupt):
    trace_probe("a")
    (file,) = cache_directory.get_cache_directory("traced").iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert [trace_probe("a"), trace_probe("a")] == [True, False]


def test_trace_cache_tolerates_unwritable_directory(trace_probe, tmp_path):
    (tmp_path / "point_jax").write_text("a file where the directory would be")
    assert [trace_probe("a"), trace_probe("a")] == [True, True]
