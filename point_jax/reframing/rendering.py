"""Renders the output's frames: cropped along a trajectory, or annotated with the rankings."""

import bisect
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from data_pipelines.boxes import rescale_boxes
from data_pipelines.images import drawing
from data_pipelines.records import Pixels
from data_pipelines.video.frame import Frame
from point_jax.cropping.selection import fit_aspect_ratio
from point_jax.reframing.encoder import Renderer, get_pixel_format
from point_jax.reframing.trajectory import Trajectory, Window, has_ratio
from point_jax.results import FrameRanking
from point_jax.video.tracker import interpolate_boxes

# The background is blurred at a low resolution, which is much faster.
_BACKGROUND_SIDE, _BACKGROUND_SIGMA, _BACKGROUND_GAIN = 64, 3, 0.7
_MIN_CUBIC_SCALE = 0.75


def create_crop_renderer(
    trajectory: Trajectory, first_frame: Frame, size: tuple[int, int]
) -> Renderer:
    """A stream may change its frame size, so every frame is resized to that of `first_frame`."""
    pixel_format = get_pixel_format(first_frame)

    def render_frame(frame: Frame) -> np.ndarray:
        pixels = frame.convert_pixels(*first_frame.size, pixel_format)
        windows = trajectory.get_windows(frame.time)
        pane_size = (size[0], size[1] // len(windows))
        panes = [_render_pane(pixels, window, pane_size) for window in windows]
        return panes[0] if len(panes) == 1 else np.vstack(panes)

    return Renderer(size, render_frame, keeps_color_space=True)


def _render_pane(pixels: np.ndarray, window: Window, size: tuple[int, int]) -> np.ndarray:
    """Fills the pane with `window` or, if their ratios differ, fits it over a blurred copy."""
    width, height = window[2:] - window[:2]
    if has_ratio(width, height, size[0] / size[1]):
        return _fill_pane(pixels, window, size)
    small_size = fit_aspect_ratio((_BACKGROUND_SIDE,) * 2, size[0] / size[1])
    blurred = cv2.GaussianBlur(_fill_pane(pixels, window, small_size), (0, 0), _BACKGROUND_SIGMA)
    pane = cv2.resize((_BACKGROUND_GAIN * blurred).astype(pixels.dtype), size)
    fitted_width, fitted_height = fit_aspect_ratio(size, width / height)
    left, top = (size[0] - fitted_width) // 2, (size[1] - fitted_height) // 2
    content = _resize_pixels(_slice_window(pixels, window.round()), fitted_width, fitted_height)
    pane[top : top + fitted_height, left : left + fitted_width] = content
    return pane


def _fill_pane(pixels: np.ndarray, window: Window, size: tuple[int, int]) -> np.ndarray:
    """Scales `window` to cover `size`, positioned to an output pixel so that a pan is smooth."""
    scale = (size / (window[2:] - window[:2])).max()
    center, half_size = (window[:2] + window[2:]) / 2, np.divide(size, 2 * scale)
    start, stop = np.floor(center - half_size + 1e-6), np.ceil(center + half_size - 1e-6)
    width, height = np.maximum(((stop - start) * scale).round(), size).astype(int).tolist()
    scaled = _resize_pixels(_slice_window(pixels, np.r_[start, stop]), width, height)
    offset = ((center - half_size - start) * scale).round()
    left, top = np.clip(offset, 0, (width - size[0], height - size[1])).astype(int)
    return scaled[top : top + size[1], left : left + size[0]]


def _slice_window(pixels: np.ndarray, window: Window) -> np.ndarray:
    left, top, right, bottom = np.maximum(window, 0).astype(int)
    return pixels[top:bottom, left:right]


def _resize_pixels(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    may_alias = width < _MIN_CUBIC_SCALE * pixels.shape[1]
    interpolation = cv2.INTER_AREA if may_alias else cv2.INTER_CUBIC
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


def create_annotation_renderer(rankings: Sequence[FrameRanking], first_frame: Frame) -> Renderer:
    size = first_frame.size
    width, height = (side // 2 * 2 for side in size)
    times = [ranking.time for ranking in rankings]

    def render_frame(frame: Frame) -> Pixels:
        image = Image.fromarray(frame.to_srgb(*size)[:height, :width])
        index = bisect.bisect_right(times, frame.time)
        if index:
            ranking, after = rankings[index - 1], rankings[min(index, len(times) - 1)]
            if after.shot != ranking.shot and frame.time >= after.shot_start:
                ranking = after
            boxes, order = ranking.boxes, ranking.order
            if after.time > ranking.time and after.shot == ranking.shot:
                fraction = (frame.time - ranking.time) / (after.time - ranking.time)
                boxes = interpolate_boxes(boxes, ranking.ids, after.boxes, after.ids, fraction)
            boxes = rescale_boxes(boxes, ranking.size, size)
            labels = [f"{rank}: id {ranking.ids[person]}" for rank, person in enumerate(order, 1)]
            drawing.draw_ranked_boxes(image, boxes[order], labels)
        return np.asarray(image)

    return Renderer((width, height), render_frame, keeps_color_space=False)
