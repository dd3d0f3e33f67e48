"""Computes mel-frequency cepstral coefficients, as python_speech_features does by default."""

import numpy as np
import scipy.fft
from jaxtyping import Float

SAMPLE_RATE = 16_000
STEP_SAMPLES, FRAME_SAMPLES = 160, 400  # 10 and 25 ms
COEFFICIENT_COUNT = 13
_FFT_SIZE, _FILTER_COUNT, _LIFTER, _PRE_EMPHASIS = 512, 26, 22, 0.97


def compute_mfcc(samples: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "frames 13"]:
    """Returns the coefficients of each complete frame. The first is the log of its energy."""
    signal = samples.astype(np.float64)
    signal[1:] -= _PRE_EMPHASIS * signal[:-1]
    frames = np.lib.stride_tricks.sliding_window_view(signal, FRAME_SAMPLES)[::STEP_SAMPLES]
    power = np.abs(np.fft.rfft(frames, _FFT_SIZE)) ** 2 / _FFT_SIZE
    cepstrum = scipy.fft.dct(_compute_log(power @ _build_mel_filters().T), norm="ortho")
    lifter = 1 + _LIFTER / 2 * np.sin(np.pi * np.arange(COEFFICIENT_COUNT) / _LIFTER)
    coefficients = cepstrum[:, :COEFFICIENT_COUNT] * lifter
    coefficients[:, 0] = _compute_log(power.sum(axis=1))
    return coefficients.astype(np.float32)


def _build_mel_filters() -> Float[np.ndarray, "filters bins"]:
    """Returns triangular filters, whose corners are evenly spaced in log(1 + Hz / 700)."""
    hertz = 700 * (np.geomspace(1, 1 + SAMPLE_RATE / 2 / 700, _FILTER_COUNT + 2) - 1)
    corners = np.floor((_FFT_SIZE + 1) * hertz / SAMPLE_RATE)
    bins = np.arange(_FFT_SIZE // 2 + 1)
    return np.stack([np.interp(bins, corners[i : i + 3], [0, 1, 0]) for i in range(_FILTER_COUNT)])


def _compute_log(energy: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(energy, np.finfo(np.float64).eps))
