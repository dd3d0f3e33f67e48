"""Ranks the people in an image or a video by importance."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator

from ml_collections import ConfigDict

from data_pipelines.datasets.synthetic import SYNTHETIC_MODEL_WARNING
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.records import Record
from point_jax.detectors.factory import DetectorFactory
from point_jax.rankers.base import Ranker
from point_jax.results import FrameRanking, Ranking

__version__ = "0.6.0"
__all__ = ["FrameRanking", "PhotoError", "Ranker", "Ranking", "Record", "UserError", "load"]


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Disables the garbage collector, which slows imports and finds no garbage in them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(
    model: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | ConfigDict | None = None,
    detector: str | os.PathLike[str] | None = None,
    dtype: str = "auto",
    min_confidence: float | None = None,
) -> Ranker:
    """Loads a model for ranking. No code from the model's directory is run.

    Args:
        model: `"bodies"` or `"faces"` for a shipped model; a model directory; a run directory,
            which gives its best model on validation; `"hf://user/name"` or
            `"hf://user/name@revision"` for a model on the Hugging Face hub; or the name of a rule
            that needs no training, such as `"max_scale"`. The default is `bodies`, or `faces` if
            `detector` finds faces.
        config: For a model with custom modules, the config that it was trained with, as a file or a
            `ConfigDict`.
        detector: A local copy of the detector's weights, for a machine without a network.
        dtype: The precision of the model's features, "float32" or "bfloat16". With "auto", it
            depends on the model and the device.
        min_confidence: Excludes the people whose confidence is lower, whether they are detected or
            given. By default, each detector has its own threshold, and given boxes have none.

    Returns:
        The ranker.

    Raises:
        UserError: There is no such model, or it cannot be read.
    """
    # Imported late, so that --help and flag errors do not import JAX.
    with _disable_gc():
        from point_jax.store import shipped
        from point_jax.store.loading import load_ranker

    detectors = DetectorFactory([os.fspath(detector)] if detector else [], min_confidence)
    name = shipped.get_model_directory(detectors.default_box_kind) if model is None else model
    ranker = load_ranker(name, config, dtype=dtype, detectors=detectors)
    if ranker.is_synthetic:
        warnings.warn(f"{model}: {SYNTHETIC_MODEL_WARNING}", stacklevel=2)
    return ranker
