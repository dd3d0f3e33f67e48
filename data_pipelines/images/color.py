"""Reads an image's color space, and converts images of any mode or color space to 8-bit sRGB."""

import contextlib
import functools
import io
import re
import struct
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, TiffImagePlugin

from data_pipelines.color_tags import ADOBE_RGB, BT709, HLG, LINEAR, PQ, PRIMARIES, Cicp, ColorSpace
from data_pipelines.images.errors import PILLOW_DECODE_ERRORS

_D65 = (0.3127, 0.3290)
_BIT_DEPTHS = (8, 10, 12, 16, 24, 31, 32)
_BRIGHT_QUANTILE = 0.99
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_TONE_MAP_KNEE = 0.5  # linear values below it are unchanged
_LUT_SIZE = 33
_HEADER_BYTES = 2**18
_CICP_BOXES = {
    "PNG": (re.compile(rb"\x00\x00\x00\x04cICP(..)", re.DOTALL), "BB"),
    "AVIF": (re.compile(rb"colrnclx(....)", re.DOTALL), ">HH"),
}


def read_color_space(image: Image.Image, file: IO[bytes] | None = None) -> ColorSpace:
    """Returns the color space of an opened image. Pillow skips the tags of a PNG or AVIF `file`."""
    cicp = _read_cicp(image, file)
    profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    has_priority = image.format == "PNG" or (cicp and cicp.is_hdr)
    if cicp and not cicp.is_srgb and (has_priority or not profile):
        return cicp
    if not profile and _has_adobe_rgb_tags(image):
        return Cicp(ADOBE_RGB, ADOBE_RGB)
    return profile or None


def convert_to_srgb(image: Image.Image, color_space: ColorSpace) -> Image.Image:
    """Converts an 8-bit RGB image, and tone-maps HDR. An invalid ICC profile is ignored."""
    if isinstance(color_space, Cicp) and not color_space.is_srgb:
        return image.filter(_build_lookup_table(color_space))
    if isinstance(color_space, bytes) and (transform := _build_icc_transform(color_space)):
        converted = transform.apply(image)
        converted.info.pop("icc_profile", None)
        return converted
    return image


def _read_cicp(image: Image.Image, file: IO[bytes] | None) -> Cicp | None:
    if nclx := image.info.get("nclx_profile"):
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if file is None or image.format not in _CICP_BOXES:
        return None
    position = file.tell()
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    file.seek(position)
    pattern, layout = _CICP_BOXES[image.format]
    match = pattern.search(header)
    return Cicp(*struct.unpack(layout, match[1])) if match else None


def _has_adobe_rgb_tags(image: Image.Image) -> bool:
    """Returns whether EXIF has the DCF index R03, by which cameras mark Adobe RGB."""
    if b"R03\0" not in image.info.get("exif", b""):
        return False
    with contextlib.suppress(*PILLOW_DECODE_ERRORS):
        interoperability = image.getexif().get_ifd(ExifTags.IFD.Interop)
        return interoperability.get(ExifTags.Interop.InteropIndex) == "R03"
    return False


@functools.lru_cache(maxsize=8)
def _build_icc_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        srgb, no_cache = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # for threads
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, "RGB", "RGB", flags=no_cache)
    except PILLOW_DECODE_ERRORS:
        return None


@functools.cache
def _build_lookup_table(cicp: Cicp) -> ImageFilter.Color3DLUT:
    levels = np.linspace(0, 1, _LUT_SIZE)
    encoded = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], axis=-1)
    to_srgb = np.linalg.solve(_compute_xyz_matrix(BT709), _compute_xyz_matrix(cicp.primaries))
    linear = np.maximum(_decode_transfer(encoded, cicp.transfer) @ to_srgb.T, 0)
    if cicp.is_hdr:  # Reinhard's curve above the knee, for each channel, which interpolates well
        excess = np.maximum(linear - _TONE_MAP_KNEE, 0) / (1 - _TONE_MAP_KNEE)
        linear = np.minimum(linear, _TONE_MAP_KNEE) + (1 - _TONE_MAP_KNEE) * excess / (1 + excess)
    srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LUT_SIZE, srgb.astype(np.float32))


def _decode_transfer(encoded: np.ndarray, transfer: int) -> np.ndarray:
    """Returns linear light, in which 1 is the reference white."""
    if transfer == PQ:  # SMPTE ST 2084
        power = encoded ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        return 10_000 * ratio ** (16384 / 2610) / _REFERENCE_WHITE_NITS
    if transfer == HLG:  # ITU-R BT.2100, on a display of 1,000 nits
        upper = (np.exp((encoded - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(encoded <= 0.5, encoded**2 / 3, upper)
        luminance = scene @ [0.2627, 0.6780, 0.0593]
        return 1000 * scene * luminance[..., None] ** 0.2 / _REFERENCE_WHITE_NITS
    if transfer in (LINEAR, ADOBE_RGB):
        return encoded ** (1 if transfer == LINEAR else 563 / 256)
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def _compute_xyz_matrix(primaries: int) -> np.ndarray:
    x, y = np.reshape([*PRIMARIES.get(primaries, PRIMARIES[BT709]), *_D65], (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y]) / y
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def convert_to_8_bit(gray: Image.Image) -> Image.Image:
    """Scales a 16-bit or 32-bit grayscale image to 8 bits.

    Such images seldom use their full range, so the bit depth is inferred from a high quantile, and
    hot pixels above it are clipped.
    """
    values = np.asarray(gray)
    is_unsigned = getattr(gray, "tag_v2", {}).get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
    if gray.format == "TIFF" and gray.mode == "I" and is_unsigned:
        values = values.view(np.uint32)  # Pillow has no such mode, and reads them as signed
    if values.min() < 0:
        values = values.astype(np.int64) - values.min()
    bright = int(np.quantile(values, _BRIGHT_QUANTILE, method="lower"))
    bits = next(bits for bits in _BIT_DEPTHS if bright < 2**bits)
    return Image.fromarray(np.minimum(values >> (bits - 8), 255).astype(np.uint8))


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Converts an image to RGB, with white where it is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        image = converted or image
    if image.has_transparency_data:  # transparent pixels may hold any color
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
