"""Spectral-residual saliency (Hou and Zhang, CVPR 2007), instead of the paper's detector."""

import cv2
import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import Boxes
from data_pipelines.images.resize import resize_image
from data_pipelines.records import Pixels

MAP_SIZE = 64
_SMOOTHING = 2.5


def compute_saliency_map(pixels: Pixels) -> Float[np.ndarray, "size size"]:
    """Returns a saliency map that sums to 1, made by removing the log spectrum's smooth trend."""
    gray = cv2.cvtColor(resize_image(pixels, MAP_SIZE, MAP_SIZE), cv2.COLOR_RGB2GRAY)
    spectrum = np.fft.fftshift(np.fft.fft2(gray))
    log_amplitude = np.log1p(np.abs(spectrum))
    residual = log_amplitude - cv2.blur(log_amplitude, (3, 3))
    energy = np.abs(np.fft.ifft2(np.exp(residual + 1j * np.angle(spectrum)))) ** 2
    smooth = cv2.GaussianBlur(energy, (0, 0), _SMOOTHING)
    return smooth / smooth.sum()


def sum_inside_boxes(
    saliency: Float[np.ndarray, "size size"], fractions: Boxes
) -> Float[np.ndarray, " people"]:
    """Returns the map's sum inside each box. Boxes are given as fractions of the image.

    A cell that a box covers only partly counts in proportion.
    """
    cells = np.arange(len(saliency))
    covered = np.clip(fractions[..., None] * len(saliency) - cells, 0, 1)
    x_coverage, y_coverage = covered[:, 2] - covered[:, 0], covered[:, 3] - covered[:, 1]
    return ((y_coverage @ saliency) * x_coverage).sum(axis=1)
