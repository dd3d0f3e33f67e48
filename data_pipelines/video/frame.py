"""A decoded video frame, and its conversion to the RGB pixels that a player shows."""

import dataclasses
import functools
import struct
import threading
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from data_pipelines.color_tags import UNSPECIFIED, Cicp
from data_pipelines.errors import PhotoError
from data_pipelines.images.color import convert_to_srgb
from data_pipelines.records import Pixels


class DisplayTransform(NamedTuple):
    """The transform that a player applies to a video's stored frames.

    Attributes:
        margins: The stored pixels that the container crops at the top, bottom, left and right.
        pixel_aspect: The width of a stored pixel over its height.
        is_transposed: Whether rows become columns.
        steps: After that, −1 for the rows and for the columns if they are reversed, or else 1.
    """

    margins: tuple[int, ...]
    pixel_aspect: float
    is_transposed: bool
    steps: tuple[int, int]


def read_display_transform(stream: av.VideoStream, first: av.VideoFrame) -> DisplayTransform:
    """Reads the transform. The display matrix maps x and y to a·x + c·y and b·x + d·y."""
    matrix = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (
        np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    )
    is_transposed = abs(b) > abs(a)
    y_step, x_step = (-1 if factor < 0 else 1 for factor in ((b, c) if is_transposed else (d, a)))
    cropping = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    margins = struct.unpack_from("<4I", cropping)
    pixel_aspect = float(stream.sample_aspect_ratio or 1)
    return DisplayTransform(margins, pixel_aspect, is_transposed, (y_step, x_step))


def reformat_frame(frame: av.VideoFrame, **options: Any) -> av.VideoFrame:
    """Returns `frame.reformat(**options)`. It reuses the scaler, whose setup takes milliseconds."""
    reformatter = _get_reformatter(threading.get_ident(), *options.values())
    return reformatter.reformat(frame, threads=1, **options)


@functools.lru_cache(maxsize=64)
def _get_reformatter(*_: Any) -> VideoReformatter:
    return VideoReformatter()


@dataclasses.dataclass(frozen=True)
class Frame:
    """A decoded frame, which is converted to RGB only on demand.

    Attributes:
        video: The file that it is from.
        index: Its number among the decoded frames, from 0.
        time: The seconds since the first frame.
        timeline_time: Its time on the file's `Timeline`.
        duration: Its display duration in seconds, as the file states it.
        follows_loss: Whether the file has lost frames before it, so that `index` is too low.
    """

    video: Path
    index: int
    time: float
    timeline_time: float
    duration: float
    follows_loss: bool
    stored: av.VideoFrame
    display: DisplayTransform

    @property
    def size(self) -> tuple[int, int]:
        """The width and height after the display transform."""
        top, bottom, left, right = self._margins
        width = round((self.stored.width - left - right) * self.display.pixel_aspect)
        size = (width, self.stored.height - top - bottom)
        return size[::-1] if self.display.is_transposed else size

    @property
    def color_space(self) -> Cicp:
        return Cicp(self.stored.color_primaries, self.stored.color_trc)

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.to_srgb(*self.size)

    def to_srgb(self, width: int, height: int) -> Pixels:
        """Returns the displayed frame in sRGB, resized to `width` × `height`.

        HDR is tone-mapped.
        """
        pixels = self.convert_pixels(width, height, "rgb24")
        if self.color_space.is_srgb:
            return pixels
        return np.asarray(convert_to_srgb(Image.fromarray(pixels), self.color_space))

    def convert_pixels(self, width: int, height: int, pixel_format: str) -> np.ndarray:
        """Returns the displayed frame in its own color space, as "rgb24" or "rgb48le"."""
        _, _, is_transposed, (y_step, x_step) = self.display
        if is_transposed:
            width, height = height, width
        top, bottom, left, right = self._margins
        x_scale = width / (self.stored.width - left - right)
        y_scale = height / (self.stored.height - top - bottom)
        left, top = round(left * x_scale), round(top * y_scale)
        try:
            pixels = reformat_frame(
                self.stored,
                format=pixel_format,
                width=left + width + round(right * x_scale),
                height=top + height + round(bottom * y_scale),
                src_colorspace=self._guess_matrix(),
                interpolation="AREA",
            ).to_ndarray()
        except av.FFmpegError as error:
            raise PhotoError(
                f"{self.video} cannot be converted to RGB from {self.stored.format.name} with "
                f"color matrix {self.stored.colorspace} ({error.strerror}); export it as BT.709."
            ) from None
        pixels = pixels[top : top + height, left : left + width]
        pixels = pixels.swapaxes(0, 1) if is_transposed else pixels
        return np.ascontiguousarray(pixels[::y_step, ::x_step])

    @property
    def _margins(self) -> tuple[int, ...]:
        top, bottom, left, right = margins = self.display.margins
        is_valid = left + right < self.stored.width and top + bottom < self.stored.height
        return margins if is_valid else (0, 0, 0, 0)

    def _guess_matrix(self) -> Colorspace | None:
        """Returns the matrix that players assume for an untagged frame, where it is not BT.601."""
        frame = self.stored
        if frame.colorspace != UNSPECIFIED or frame.format.is_rgb:
            return None
        if self.color_space.is_hdr:
            return Colorspace.BT2020
        is_hd = frame.width >= 1280 or frame.height > 576
        return Colorspace.ITU709 if is_hd else None
