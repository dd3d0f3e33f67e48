"""Flips and resizes images, and resamples their regions into square patches."""

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from data_pipelines.boxes import Boxes
from data_pipelines.records import Pixels

Region = Float[np.ndarray, "4"]
Patch = UInt8[np.ndarray, "size size 3"]

IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)
PADDING_COLOR = tuple(IMAGENET_MEAN.round().tolist())  # zero after normalization


def flip_horizontally(pixels: Pixels, boxes: Boxes) -> tuple[Pixels, Boxes]:
    """Flips an image and its boxes horizontally."""
    width = pixels.shape[1]
    left, top, right, bottom = boxes.astype(np.float64).T
    return cv2.flip(pixels, 1), np.stack([width - right, top, width - left, bottom], axis=1)


def resize_image(pixels: Pixels, width: int, height: int) -> Pixels:
    """Resizes an image with antialiasing.

    It halves the image while that is more than twice too large, and then resizes it bilinearly.
    This is faster than OpenCV's area interpolation.
    """
    while pixels.shape[1] > 2 * width and pixels.shape[0] > 2 * height:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
    return cv2.resize(pixels, (width, height))


class BilinearCropper:
    """Crops and resizes regions with antialiasing, at a cost independent of a region's size.

    Each patch is sampled bilinearly, at sub-pixel positions, from the level of an image pyramid at
    which the region is about the patch's size. Width and height are halved independently.
    """

    def __init__(self, pixels: Pixels) -> None:
        self._size = np.array(pixels.shape[1::-1])
        self._pyramid = {(0, 0): pixels}

    def __call__(self, region: Region, size: int) -> Patch:
        extent = region[2:] - region[:2]
        levels = np.log2(np.maximum(extent / size, 1)).round().astype(int)
        source = self._get_level(*levels.tolist())
        scale = source.shape[1::-1] / self._size
        step = extent * scale / size
        first_center = region[:2] * scale + step / 2 - 0.5
        is_inside = region[:2].min() > -0.5 and (region[2:] - self._size).max() < 0.5
        return cv2.warpAffine(
            source,
            np.array([[step[0], 0, first_center[0]], [0, step[1], first_center[1]]]),
            (size, size),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE if is_inside else cv2.BORDER_CONSTANT,
            borderValue=PADDING_COLOR,
        )

    def _get_level(self, x_level: int, y_level: int) -> Pixels:
        if (x_level, y_level) not in self._pyramid:
            # Halving both axes at once is cheapest, so those steps come first.
            if x_level == y_level:
                larger = self._get_level(x_level - 1, y_level - 1)
            elif x_level > y_level:
                larger = self._get_level(x_level - 1, y_level)
            else:
                larger = self._get_level(x_level, y_level - 1)
            size = np.maximum(self._size >> [x_level, y_level], 1).tolist()
            self._pyramid[x_level, y_level] = cv2.resize(
                larger, size, interpolation=cv2.INTER_LINEAR
            )
        return self._pyramid[x_level, y_level]


class NearestCropper:
    """Crops and resizes as the authors' code does: at integer pixels, by nearest neighbor."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels

    def __call__(self, region: Region, size: int) -> Patch:
        left, top, right, bottom = region.astype(int)
        crop = self._pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
        return cv2.resize(crop, (size, size), interpolation=cv2.INTER_NEAREST_EXACT)
