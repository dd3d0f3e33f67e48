"""Extracts crops from an image, and encodes them without private metadata."""

import io
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from data_pipelines import images
from data_pipelines.color_tags import ADOBE_RGB, Cicp
from data_pipelines.images import credits
from data_pipelines.images.color import convert_to_8_bit, convert_to_rgb, convert_to_srgb
from data_pipelines.images.errors import translate_decode_errors
from data_pipelines.records import Record
from point_jax.cropping.selection import CropBox

_COLOR_KEYS = ("icc_profile", "nclx_profile", "transparency")
_QUALITY = 95
_REDUCING_GAP = 2  # averaging down to twice the size first is much faster, and looks the same
_UNCALIBRATED = 0xFFFF


class Crop(NamedTuple):
    """A region of an EXIF-transposed image.

    Attributes:
        image: The pixels, in the source's mode. Its `info` has only the color profile and the
            blocks of `credits.read_credits`.
        cicp: The color space, if the source has tags instead of a profile.
        is_animated: Whether the source has further frames or pages, which are not cropped.
    """

    image: Image.Image
    cicp: Cicp | None = None
    is_animated: bool = False


class CropRegion(NamedTuple):
    """A crop box, and the width and height to resize it to, if any."""

    box: CropBox
    size: tuple[int, int] | None = None

    @property
    def scale(self) -> float:
        """The factor by which the region is resized. Above 1, it is enlarged."""
        left, top, right, bottom = self.box
        return min(self.size[0] / (right - left), self.size[1] / (bottom - top)) if self.size else 1


def extract_crops(
    record: Record, regions: Sequence[CropRegion], *, to_8_bit: bool = False
) -> Iterator[Crop]:
    """Yields each region, from one decoding. `to_8_bit` scales 16-bit grayscale as ranking does."""
    full_size = images.size_of(record)
    # A reduced decoding is antialiased, so 1.4 times the pixels suffice instead of twice.
    scale_needed = 0.7 * max(region.scale for region in regions)
    with (
        images.open_transposed(record, scale_needed) as (image, source, color_space),
        translate_decode_errors(record.display_name),
    ):
        info = {key: image.info[key] for key in _COLOR_KEYS if key in image.info}
        info.update(credits.read_credits(source).items())
        # An MPO's further frames are depth and gain maps.
        is_animated = source.format != "MPO" and getattr(source, "is_animated", False)
        cicp = color_space if isinstance(color_space, Cicp) else None
        if to_8_bit and image.mode.startswith("I"):
            image = convert_to_8_bit(image)
        for box, size in regions:
            if size:
                scaled_box = np.multiply(box, image.size * 2) / (full_size * 2)
                crop = _resize_region(image, tuple(scaled_box.tolist()), size)
            else:
                crop = image.crop(box)
            crop.info = dict(info.items())
            if crop.mode != image.mode:
                crop.info.pop("transparency", None)
            yield Crop(crop, cicp, is_animated)


def _resize_region(image: Image.Image, box: Any, size: tuple[int, int]) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow cannot reduce these modes
        return image.convert("I").resize(size, Image.Resampling.LANCZOS, box).convert("I;16")
    # Palette indices and a transparent color cannot be interpolated.
    if image.mode in ("1", "P", "PA") or "transparency" in image.info:
        mode = "L" if image.mode in ("1", "L") else "RGB"
        image = image.convert(f"{mode}A" if image.has_transparency_data else mode)
    return image.resize(size, Image.Resampling.LANCZOS, box, _REDUCING_GAP)


def convert_crop_to_rgb(crop: Crop) -> Image.Image:
    """Converts a crop to 8-bit RGB, whose profile and credits `save` writes in any format."""
    image = crop.image
    has_profile = image.mode in ("RGB", "RGBA", "P") and not crop.cicp
    keys = ("exif", "xmp", "icc_profile") if has_profile else ("exif", "xmp")
    metadata = {key: image.info[key] for key in keys if key in image.info}
    rgb = convert_to_srgb(convert_to_rgb(image), crop.cicp)
    rgb.info = dict(metadata.items())
    rgb.encoderinfo = metadata  # Pillow's JPEG and WebP writers do not read `info`
    return rgb


def encode_crop(crop: Crop, suffix: str) -> bytes:
    """Encodes `crop` in the format of `suffix`, or as JPEG if Pillow does not know the suffix."""
    try:
        return _encode_in_format(crop, Image.registered_extensions().get(suffix.lower(), "JPEG"))
    except (OSError, ValueError, KeyError):  # the suffix did not match the source's format
        return _encode_in_format(crop, "TIFF" if crop.image.mode == "CMYK" else "PNG")


def _encode_in_format(crop: Crop, file_format: str) -> bytes:
    image, cicp = crop.image, crop.cicp
    options: dict[str, Any] = {str(key): value for key, value in image.info.items()}
    is_jpeg = file_format in ("JPEG", "MPO")
    if cicp and cicp.primaries == ADOBE_RGB and is_jpeg:
        options["exif"] = _add_adobe_rgb_tags(options.get("exif"))
    elif cicp and (cicp.primaries == ADOBE_RGB or file_format not in ("PNG", "AVIF", "HEIF")):
        image, cicp = convert_to_srgb(convert_to_rgb(image), cicp), None
        options.pop("icc_profile", None)
    if is_jpeg or file_format in ("WEBP", "AVIF", "HEIF"):
        options["quality"] = _QUALITY
    if is_jpeg and "iptc" in options:
        options["extra"] = credits.build_iptc_segment(options["iptc"])
    if file_format == "TIFF":
        options["tiffinfo"] = _build_tiff_tags(crop.image)
    if file_format == "PNG":
        options["pnginfo"] = _build_png_chunks(cicp, options.get("xmp"))
    if file_format == "AVIF" and cicp:
        names = ("color-primaries", "transfer-characteristics")
        options["advanced"] = dict(zip(names, map(str, cicp), strict=True))
    image.save(stream := io.BytesIO(), file_format, **options)
    content = stream.getvalue()
    if file_format == "AVIF" and cicp and b"colrnclx" in content:  # Pillow tags it as sRGB
        start = content.index(b"colrnclx") + len(b"colrnclx")
        content = content[:start] + struct.pack(">HH", *cicp) + content[start + 4 :]
    return content


def _add_adobe_rgb_tags(block: bytes | None) -> bytes:
    exif = Image.Exif()
    if block:
        exif.load(block)
        exif.update({tag: text.encode("latin-1") for tag, text in exif.items()})
    interoperability = {ExifTags.Interop.InteropIndex: "R03"}
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ColorSpace: _UNCALIBRATED,
        ExifTags.IFD.Interop: interoperability,
    }
    return exif.tobytes()


def _build_tiff_tags(image: Image.Image) -> dict[int, bytes]:
    """Returns the credits as TIFF tags. Pillow would convert the text of `exif` to ASCII."""
    blocks = {TiffImagePlugin.XMP: "xmp", TiffImagePlugin.IPTC_NAA_CHUNK: "iptc"}
    tags = {tag: image.info[key] for tag, key in blocks.items() if key in image.info}
    return tags | credits.read_exif_credits(image)


def _build_png_chunks(cicp: Cicp | None, xmp: bytes | None) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    if cicp:
        chunks.add(b"cICP", bytes([*cicp, 0, 1]))  # RGB, in the full range
    if xmp:
        chunks.add_itxt("XML:com.adobe.xmp", xmp)
    return chunks
