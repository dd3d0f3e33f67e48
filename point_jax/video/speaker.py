"""Runs LR-ASD on padded, masked batches of face tracks."""

import functools
import logging
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from data_pipelines import mfcc
from data_pipelines.errors import UserError
from data_pipelines.inputs import stack_padded
from data_pipelines.utils.hashing import hash_bytes
from data_pipelines.utils.streams import iter_batches
from data_pipelines.video.soundtrack import SoundtrackReader
from point_jax.models import lr_asd
from point_jax.models.torch_archive import parse_torch_archive
from point_jax.runtime import compilation_cache, devices, trace_cache
from point_jax.runtime.forking import check_not_forked
from point_jax.video import speaker_weights

_LOGGER = logging.getLogger(__name__)

WINDOW_FRAMES = 2 * lr_asd.FRAME_RATE
MAX_FACE_COUNT = 8
# The GRUs smooth a change of speaker over their context, so it is only 0.3 s to either side.
_CONTEXT_FRAMES = 15
_FRAME_SAMPLES = mfcc.SAMPLE_RATE // lr_asd.FRAME_RATE
_WINDOW_SAMPLES = WINDOW_FRAMES * _FRAME_SAMPLES + mfcc.FRAME_SAMPLES - mfcc.STEP_SAMPLES
_INT16_SCALE = 2**15


class SpeakerDetector:
    """Computes the probability that each face is speaking.

    Attributes:
        fingerprint: The digest of its weights.
    """

    def __init__(self, content: bytes) -> None:
        """Takes the content of a file of weights, and raises `UserError` with a clause."""
        check_not_forked()
        compilation_cache.enable_cache()
        state = parse_torch_archive(content)
        shapes = trace_cache.eval_shape_cached(lr_asd.initialize_variables, "LR-ASD")
        self._variables = jax.device_put(lr_asd.convert_state_dict(state, shapes))
        self._batch_size = min(devices.choose_batch_size(), MAX_FACE_COUNT)
        self.fingerprint = hash_bytes(content)

    def detect_speech(
        self,
        soundtrack: SoundtrackReader,
        first_frame: int,
        patches: UInt8[np.ndarray, "faces frames side side"],
        mask: Bool[np.ndarray, "faces frames"],
    ) -> Float[np.ndarray, "faces frames"]:
        """Scores one window. `first_frame` is its start, in frames of 1/25 s."""
        samples = soundtrack.read_samples(first_frame * _FRAME_SAMPLES, _WINDOW_SAMPLES)
        if not samples.any():
            return np.zeros(mask.shape)
        audio, size = mfcc.compute_mfcc(_INT16_SCALE * samples), self._batch_size
        outputs = [
            _compute_probabilities(
                self._variables,
                audio,
                stack_padded([*patches[rows]], size),
                stack_padded([*mask[rows]], size),
            )
            for rows in iter_batches(range(len(mask)), size)
        ]
        return np.concatenate(outputs, dtype=np.float64)[: len(mask)]


@jax.jit
@functools.partial(trace_cache.cache_trace, cache_key="LR-ASD")
def _compute_probabilities(*arguments: Array) -> Float[Array, "faces frames"]:
    return jax.nn.softmax(lr_asd.LrAsd(_CONTEXT_FRAMES).apply(*arguments))[..., 1]  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1)
def load_local_detector(file: Path, signature: str | None) -> SpeakerDetector:
    """Loads the weights in `file`. `signature` invalidates the cached result if it changes."""
    content = speaker_weights.read_local_weights(file)
    try:
        return SpeakerDetector(content)
    except UserError as error:
        raise UserError(
            f"{file} does not hold LR-ASD's weights: {error}. Fetch {speaker_weights.URL} again."
        ) from None


@functools.cache
def load_default_detector() -> SpeakerDetector | None:
    """Loads the pinned weights. If their download fails, it logs one line and returns None."""
    try:
        return SpeakerDetector(speaker_weights.download_weights())
    except UserError as error:
        _LOGGER.warning(
            f"Mouth motion decides who speaks, as the speaker detector's weights {error}. To use "
            f"the audio, fetch {speaker_weights.URL} and pass it as --speaker_weights=FILE."
        )
        return None
