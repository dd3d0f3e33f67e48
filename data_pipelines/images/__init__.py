"""Image decoding. All of point_jax reads pixels through this module."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin
from upath import UPath

from data_pipelines.boxes import Boxes, clip_boxes, has_area, rescale_boxes, validate_boxes
from data_pipelines.color_tags import Cicp, ColorSpace
from data_pipelines.errors import PhotoError, UnreadableImageError, UserError
from data_pipelines.images import jpeg
from data_pipelines.images.color import (
    convert_to_8_bit,
    convert_to_rgb,
    convert_to_srgb,
    read_color_space,
)
from data_pipelines.images.errors import (
    MAX_PIXELS,
    PILLOW_DECODE_ERRORS,
    make_format_error,
    make_read_error,
    make_size_error,
    register_heic_reader,
    translate_decode_errors,
)
from data_pipelines.records import DecodedImage, Pixels, Record
from data_pipelines.utils.paths import is_local, parse_path

__all__ = ["LoadedImage", "size_of"]

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPPED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that exchange width and height
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse
_EXIF_KEYS = ("exif", "Raw profile type exif")
_REDUCED_RESOLUTION = 1  # a bit of a TIFF page's NewSubfileType
_STRIP_PIXELS = 2**17
ScaleNeeded = Callable[[Boxes, int, int], float]


class LoadedImage(NamedTuple):
    """A decoded image with its boxes.

    Attributes:
        pixels: The image in RGB, possibly at a reduced scale.
        boxes: The boxes, at the scale of `pixels`.
        full_boxes: The boxes, in pixels of the full-size image.
        size: The width and height of the full-size image.
        color_space: The color space of `pixels`. HDR has been tone-mapped to sRGB.
    """

    pixels: Pixels
    boxes: Boxes
    full_boxes: Boxes
    size: tuple[int, int]
    color_space: ColorSpace = None


def decode_image(record: Record) -> Pixels:
    """Returns the image in RGB. It is EXIF-transposed, unless `record.as_stored`."""
    with _open_record(record) as reader:
        return reader.read_pixels()


@contextlib.contextmanager
def open_transposed(
    record: Record, scale_needed: float = 1
) -> Iterator[tuple[Image.Image, Image.Image, ColorSpace]]:
    """Yields the EXIF-transposed image in its own mode, the source image, and its color space.

    A JPEG is decoded at the smallest size that has twice `scale_needed`.
    """
    with _open_record(record) as reader:
        if isinstance(reader, _LazyImage):
            image = reader.read_image(_choose_reduction(scale_needed))
            yield image, reader.source, reader.stored_color_space
        else:
            image = Image.fromarray(reader.read_pixels())
            yield image, image, reader.color_space


def size_of(record: Record) -> tuple[int, int]:
    """Returns the width and height of `record`'s image as it is displayed, without decoding it."""
    if isinstance(record.image, DecodedImage):
        return record.image.size
    with _open_record(record) as reader:
        return reader.size


def load_image(record: Record, scale_needed: ScaleNeeded) -> LoadedImage:
    """Decodes an image, validates its boxes and clips them to it.

    Args:
        record: The image and its boxes.
        scale_needed: A transform's `scale_needed`. A JPEG is decoded at the smallest size that has
            twice that scale, so that the transform can still downsample it with antialiasing.

    Raises:
        PhotoError: The image cannot be decoded, or a box is invalid.
    """
    try:
        unclipped = validate_boxes(record.boxes, record.display_name)
    except UserError as error:
        raise PhotoError(*error.args) from None
    with _open_record(record) as reader:
        width, height = size = reader.size
        boxes = clip_boxes(unclipped, width, height)
        outside = ~has_area(boxes)
        if outside.any():
            row = outside.argmax()
            raise PhotoError(
                f"{record.display_name}: box {row}, {unclipped[row].tolist()}, lies outside the "
                f"{width}×{height} image; give boxes in its pixels, as a viewer shows it."
            )
        pixels = reader.read_pixels(_choose_reduction(scale_needed(boxes, width, height)))
    scaled_boxes = rescale_boxes(boxes, size, pixels.shape[1::-1])
    return LoadedImage(pixels, scaled_boxes, boxes, size, reader.color_space)


def attach_decoded_image(record: Record, scale_needed: ScaleNeeded) -> Record:
    """Returns `record` with a `DecodedImage`, so that `load_image` need not decode it again."""
    if isinstance(record.image, DecodedImage):
        return record
    loaded = load_image(record, scale_needed)
    image = DecodedImage(loaded.pixels, loaded.size, record.image, loaded.color_space)
    return dataclasses.replace(record, image=image)


def _choose_reduction(scale: float) -> int:
    """Returns the largest factor by which a JPEG can be reduced and retain twice `scale`."""
    for reduction in (8, 4, 2):
        if 2 * reduction * scale <= 1:
            return reduction
    return 1


class _ArrayImage:
    """An image that was given as an array."""

    color_space = None

    def __init__(self, pixels: np.ndarray, image_name: str) -> None:
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise PhotoError(
                f"{image_name} is a {pixels.dtype} array of shape {pixels.shape}; "
                "give RGB uint8 of shape (height, width, 3)."
            )
        self._pixels = pixels
        self.size = (pixels.shape[1], pixels.shape[0])

    def read_pixels(self, reduction: int = 1) -> Pixels:
        return np.ascontiguousarray(self._pixels)


class _CachedImage:
    """An image that was decoded before. It is decoded again only if a larger scale is requested."""

    def __init__(self, decoded: DecodedImage, record: Record) -> None:
        self._decoded, self._record = decoded, record
        self.size, self.color_space = decoded.size, decoded.color_space

    def read_pixels(self, reduction: int = 1) -> Pixels:
        if self._decoded.pixels.shape[1] >= self.size[0] // reduction:
            return self._decoded.pixels
        with _open_record(dataclasses.replace(self._record, image=self._decoded.source)) as reader:
            return reader.read_pixels(reduction)


class _LazyImage:
    """An image that Pillow has opened. `file` is None if the caller gave a PIL image."""

    def __init__(self, image: Image.Image, record: Record, file: IO[bytes] | None = None) -> None:
        self.source, self._image_name, self._file = image, record.display_name, file
        if isinstance(image, TiffImagePlugin.TiffImageFile) and file is not None:
            _seek_past_previews(image, self._image_name)
        with translate_decode_errors(self._image_name):
            self.stored_color_space = read_color_space(image, file)
        self._is_hdr = isinstance(self.stored_color_space, Cicp) and self.stored_color_space.is_hdr
        self.color_space = None if self._is_hdr else self.stored_color_space
        if image.width * image.height > MAX_PIXELS:
            raise make_size_error(self._image_name)
        # EPS is a program that Pillow would run, and floating-point pixels have no known range.
        if image.format == "EPS" or image.mode == "F":
            raise make_format_error(self._image_name)
        if not isinstance(image, TiffImagePlugin.TiffImageFile):
            self._orientation = 1 if record.as_stored else _read_exif_orientation(image)
            self.size = _get_oriented_size(image.size, self._orientation)
        elif file is None or not _has_unwanted_rotation(image, record):
            self._orientation, self.size = 1, image.size
        else:
            orientation = image.getexif()[ExifTags.Base.Orientation]
            self._orientation = _INVERSE_ORIENTATIONS.get(orientation, orientation)
            tags = image.tag_v2
            self.size = (tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH])

    def read_pixels(self, reduction: int = 1) -> Pixels:
        """Decodes the image. A JPEG file is decoded `reduction` times smaller, which is faster."""
        image = self._load_with_repair(reduction)
        if image.mode.startswith("I"):
            image = convert_to_8_bit(image)
        with translate_decode_errors(self._image_name):
            image = convert_to_rgb(image)
        if self._is_hdr:
            image = convert_to_srgb(image, self.stored_color_space)
        return _to_array(self._apply_orientation(image))

    def read_image(self, reduction: int) -> Image.Image:
        return self._apply_orientation(self._load_with_repair(reduction))

    def _apply_orientation(self, image: Image.Image) -> Image.Image:
        method = _EXIF_TRANSPOSES.get(self._orientation)
        return image if method is None else image.transpose(method)

    def _load_with_repair(self, reduction: int) -> Image.Image:
        try:
            return self._load_reduced(self.source, reduction)
        except UnreadableImageError:
            raise
        except PhotoError:
            if self._file is None or not isinstance(self.source, JpegImagePlugin.JpegImageFile):
                raise
            with translate_decode_errors(self._image_name):
                self._file.seek(0)
                repaired = jpeg.repair_missing_eoi(self._file.read())
            if repaired is None:
                raise
        image = _open_with_pillow(io.BytesIO(repaired), self._image_name)
        return self._load_reduced(image, reduction)

    def _load_reduced(self, image: Image.Image, reduction: int) -> Image.Image:
        size = (max(image.width // reduction, 1), max(image.height // reduction, 1))
        with translate_decode_errors(self._image_name):
            if reduction > 1 and self._file is not None:
                image.draft(None, size)
            image.load()
        return image


def _to_array(image: Image.Image) -> Pixels:
    """Copies in strips that fit the CPU cache, which is twice as fast for a large image."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    rows = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        bottom = min(top + rows, image.height)
        pixels[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return pixels


def _read_exif_orientation(image: Image.Image) -> int:
    """Reads the orientation from EXIF only, as OpenCV and browsers do. Corrupt EXIF is ignored."""
    # The image's own getexif falls back on XMP, and decodes an entire PNG to find EXIF at its end.
    exif_holder = Image.Image()
    exif_holder.info = {key: image.info[key] for key in _EXIF_KEYS if key in image.info}
    try:
        return exif_holder.getexif().get(ExifTags.Base.Orientation, 1)
    except PILLOW_DECODE_ERRORS:
        return 1


def _seek_past_previews(tiff: TiffImagePlugin.TiffImageFile, image_name: str) -> None:
    """Selects the first page that is not marked as a preview. A raw file has no such page."""
    with translate_decode_errors(image_name), contextlib.suppress(EOFError):
        while tiff.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION:
            tiff.seek(tiff.tell() + 1)
        return
    raise PhotoError(
        f"Only a preview of {image_name} can be decoded, as it is a raw file; export it as JPEG "
        "or TIFF."
    )


def _has_unwanted_rotation(tiff: TiffImagePlugin.TiffImageFile, record: Record) -> bool:
    """Returns whether Pillow will rotate a TIFF that should not be rotated.

    Pillow rotates a TIFF while loading it, by its orientation tag or, without one, by its XMP.
    """
    with translate_decode_errors(record.display_name):
        is_rotated = tiff.getexif().get(ExifTags.Base.Orientation) in _EXIF_TRANSPOSES
    return is_rotated and (record.as_stored or ExifTags.Base.Orientation not in tiff.tag_v2)


def _get_oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation in _SWAPPED_ORIENTATIONS else size


@contextlib.contextmanager
def _open_record(record: Record) -> Iterator[_ArrayImage | _CachedImage | _LazyImage]:
    source, image_name = record.image, record.display_name
    try:
        if isinstance(source, np.ndarray):
            yield _ArrayImage(source, image_name)
        elif isinstance(source, DecodedImage):
            yield _CachedImage(source, record)
        elif isinstance(source, Image.Image):
            yield _LazyImage(source, record)
        elif isinstance(source, str | os.PathLike | UPath | bytes):
            with _open_source(source, record.as_stored) as file:
                yield _LazyImage(_open_with_pillow(file, image_name), record, file)
        else:
            raise PhotoError(
                f"The image is a {type(source).__name__}; give a path, a file's bytes, "
                "a PIL image or an RGB uint8 NumPy array."
            )
    except MemoryError:
        raise PhotoError(
            f"There is not enough memory to decode {image_name}; scale it down, or free some."
        ) from None


def _open_source(source: str | os.PathLike[str] | bytes, as_stored: bool) -> IO[bytes]:
    if not isinstance(source, bytes):
        path = parse_path(source)
        try:
            if is_local(path) and not as_stored:
                return path.open("rb")
            # Read it all now, so that a lost connection is not mistaken for a corrupt file.
            source = path.read_bytes()
        except (OSError, ValueError) as error:  # ValueError: the path is invalid
            raise make_read_error(path, error) from None
    # An end marker lets a truncated JPEG decode, without Pillow's process-wide setting for that.
    return io.BytesIO(source + jpeg.EOI_MARKER if as_stored else source)


def _open_with_pillow(file: IO[bytes], image_name: str) -> Image.Image:
    register_heic_reader()
    with translate_decode_errors(image_name):
        try:
            return Image.open(file)
        except (Image.UnidentifiedImageError, ValueError, RuntimeError):
            file.seek(0)
            if file.read(12)[4:] != b"ftypavif":
                raise
        # The AVIF reader fails on bad EXIF but skips items of unknown type, so rename the item.
        file.seek(0)
        return Image.open(io.BytesIO(file.read().replace(b"\0\0Exif", b"\0\0skip", 1)))
