"""Tests image decoding: reduced scales, EXIF orientations, color modes and corrupt files."""

import contextlib
import errno
import io
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from helpers import encode_pixels, make_noise_image
from PIL import Image, ImageFile, PngImagePlugin

from data_pipelines import images
from data_pipelines.errors import PhotoError, UnreadableImageError
from data_pipelines.frames import FrameTransform
from data_pipelines.patches import PatchTransform
from data_pipelines.records import Record
from data_pipelines.utils.prefetch import map_in_threads

LARGE_IMAGE = np.asarray(
    Image.fromarray(make_noise_image(9, 12)).resize((1603, 1201), Image.Resampling.BICUBIC)
)
BOXES = np.array([[100.0, 200, 500, 900], [1000, 50, 1603, 700]])


@pytest.mark.parametrize(
    ("transform", "width"),
    [
        (FrameTransform(96, "body"), 201),
        (FrameTransform(101, "body"), 401),
        (FrameTransform(640, "body"), 1603),
        (PatchTransform(48, "body"), 401),
        (PatchTransform(48, "body", released=True), 1603),
    ],
)
def test_reduced_jpeg_decoding_approximates_full_resolution_inputs(transform, width):
    record = Record(encode_pixels(LARGE_IMAGE, quality=95), BOXES)
    loaded = images.load_image(record, transform.scale_needed)
    assert loaded.pixels.shape[1] == width
    np.testing.assert_array_equal(loaded.full_boxes, BOXES)
    # The last reduced pixel is partial, which shifts the far edge by less than half an input pixel.
    reduced = transform(loaded.pixels, loaded.boxes)
    full = transform(images.decode_image(record), BOXES)
    for name, value in (reduced.image | reduced.people).items():
        assert np.abs(value.astype(float) - (full.image | full.people)[name]).mean() < 3, name


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_size_of_applies_exif_orientation(file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    record = Record(
        encode_pixels(make_noise_image(32, 48), file_format, exif=exif), np.array([[2, 2, 30, 30]])
    )
    height, width = images.decode_image(record).shape[:2]
    assert images.size_of(record) == (width, height) == ((32, 48) if orientation > 4 else (48, 32))
    loaded = images.load_image(record, lambda *_: 0.25)
    np.testing.assert_allclose(loaded.boxes, record.boxes / (2 if file_format == "JPEG" else 1))


def test_load_does_not_mutate_pillow_image():
    image = Image.open(io.BytesIO(encode_pixels(LARGE_IMAGE)))
    images.load_image(Record(image, BOXES), lambda *_: 0.01)
    assert image.size == (1603, 1201)


SMALL_IMAGE = np.asarray(
    Image.fromarray(make_noise_image(3, 4)).resize((64, 48), Image.Resampling.BICUBIC)
)
# Maps each EXIF orientation to the transform from displayed pixels to stored pixels.
STORAGE_TRANSFORMS = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def decode_content(content):
    return images.decode_image(Record(content, np.zeros((0, 4))))


def encode_pil_image(image, file_format, **options):
    pillow_heif.register_heif_opener()
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_decode_applies_every_exif_orientation(file_format, tmp_path):
    for orientation, to_stored in STORAGE_TRANSFORMS.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = encode_pil_image(
            Image.fromarray(to_stored(SMALL_IMAGE)), file_format, exif=exif.tobytes()
        )
        (file := tmp_path / "wrong suffix é.JPG").write_bytes(content)
        assert images.size_of(Record(file, BOXES)) == (64, 48), orientation
        assert np.abs(decode_content(file) - SMALL_IMAGE.astype(int)).mean() < 6, orientation


def test_decode_converts_every_mode_to_rgb():
    rgb, gray = Image.fromarray(SMALL_IMAGE), Image.fromarray(SMALL_IMAGE).convert("L")
    gray_16_bit = np.asarray(gray) * np.uint16(257)
    cases = [
        (rgb, encode_pil_image(rgb.convert("CMYK"), "JPEG", quality=95)),
        (rgb, encode_pil_image(rgb.convert("CMYK"), "TIFF")),
        (rgb.quantize(), encode_pil_image(rgb.quantize(), "PNG")),
        (rgb, encode_pil_image(rgb.convert("RGBA"), "WEBP", lossless=True)),
        (
            rgb,
            encode_pil_image(
                rgb, "MPO", save_all=True, append_images=[gray.convert("RGB")], quality=95
            ),
        ),
        (gray, encode_pil_image(gray.convert("LA"), "PNG")),
        (gray, encode_pil_image(Image.fromarray(gray_16_bit), "TIFF")),
        (gray, encode_pil_image(Image.fromarray(gray_16_bit.astype(">u2")), "TIFF")),
        (
            Image.new("L", (64, 48), 255),
            encode_pil_image(
                Image.fromarray(np.dstack([SMALL_IMAGE, 0 * gray_16_bit]).astype("B")), "PNG"
            ),
        ),
    ]
    for case_index, (original, content) in enumerate(cases):
        assert (
            np.abs(decode_content(content) - np.array(original.convert("RGB"), int)).mean() < 5
        ), case_index


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decode_raises_only_photo_error_for_corrupt_files(file_format):
    intact = encode_pil_image(Image.fromarray(make_noise_image(48, 64)), file_format)
    rng = np.random.default_rng(0)
    for fraction in (0, 0.01, 0.5, 0.9):
        with pytest.raises(PhotoError):
            decode_content(intact[: int(fraction * len(intact))])
    for _ in range(60):
        corrupted = np.frombuffer(intact, np.uint8).copy()
        corrupted[rng.integers(200, size=2)] = rng.integers(256, size=2)
        with contextlib.suppress(PhotoError):
            assert decode_content(corrupted.tobytes()).shape[2] == 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("height", "is_allowed"), [(12240, True), (12260, False), (60000, False)])
def test_size_of_enforces_200_megapixel_limit_before_decoding(height, is_allowed):
    content = bytearray(encode_pixels(make_noise_image(8, 8)))
    offset = content.index(b"\xff\xc0") + 5
    content[offset : offset + 4] = height.to_bytes(2) + (16320).to_bytes(2)
    with (
        contextlib.nullcontext()
        if is_allowed
        else pytest.raises(PhotoError, match="200 megapixels")
    ):
        assert images.size_of(Record(bytes(content), BOXES)) == (16320, height)


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"optimize": True}]
)
def test_decode_accepts_missing_jpeg_eoi_but_rejects_truncated_scan(options):
    intact = encode_pixels(SMALL_IMAGE[:24, :40], quality=90, **options)
    for trailer in (b"", b"\xff", b"\0" * 40, b"\0\0SEFH\xff\x80 a phone's trailer"):
        np.testing.assert_array_equal(decode_content(intact[:-2] + trailer), decode_content(intact))
    reduced = (
        images.load_image(Record(content, BOXES[:0]), lambda *_: 0).pixels
        for content in (intact, intact[:-2])
    )
    np.testing.assert_array_equal(*reduced)
    for length in range(intact.index(b"\xff\xda"), len(intact) - 3):
        with pytest.raises(PhotoError):
            decode_content(intact[:length])


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decode_ignores_corrupt_exif(file_format):
    exif = Image.Exif()
    exif[0x010E] = "a description, which makes room"
    content = encode_pil_image(Image.fromarray(SMALL_IMAGE), file_format, exif=exif.tobytes())
    valid_exif = exif.tobytes().removeprefix(b"Exif\0\0")
    for start in (b"garbage", b"MM\0*\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff", b"II+\0"):
        garbage = start.ljust(len(valid_exif), b"\x07")
        if file_format == "PNG":  # PNG chunks have checksums, so the file is re-encoded
            corrupted = encode_pil_image(Image.fromarray(SMALL_IMAGE), "PNG", exif=garbage)
        else:
            corrupted = content.replace(valid_exif, garbage)
        assert garbage in corrupted
        np.testing.assert_array_equal(decode_content(corrupted), decode_content(content))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decode_accepts_tiff_with_out_of_range_exif_offset():
    content = encode_pil_image(Image.fromarray(SMALL_IMAGE), "TIFF", tiffinfo={0x8768: 2**30})
    np.testing.assert_array_equal(
        decode_content(content.replace(b"\x68\x87", b"\x69\x87", 1)), SMALL_IMAGE
    )


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 8])
def test_decode_ignores_xmp_only_orientation(file_format, orientation):
    xmp = f'<rdf:Description tiff:Orientation="{orientation}"/>'.encode()
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp.decode())
    content = encode_pil_image(
        Image.fromarray(SMALL_IMAGE), file_format, xmp=xmp, pnginfo=text, tiffinfo={700: xmp}
    )
    assert xmp in content
    assert images.size_of(Record(content, BOXES)) == (64, 48)
    assert np.abs(decode_content(content) - SMALL_IMAGE.astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("dtype", "shift", "offset", "suffix"),
    [
        ("int32", 0, 0, ".tif"),
        ("int32", 8, 0, ".tif"),
        ("int32", 23, 0, ".tif"),
        ("uint32", 24, 0, ".tif"),
        ("int16", 8, -(2**15), ".tif"),
        ("uint16", 0, 0, ".png"),
        ("uint16", 4, 0, ".tif"),
        ("uint16", 8, 0, ".png"),
    ],
)
def test_decode_infers_bit_depth_of_wide_integer_images(dtype, shift, offset, suffix):
    gray = np.arange(256).reshape(16, 16)
    _, content = cv2.imencode(suffix, ((gray << shift) + offset).astype(dtype))
    np.testing.assert_array_equal(decode_content(content.tobytes())[..., 0], gray)


def test_decode_distinguishes_io_errors_from_corruption(tmp_path, monkeypatch):
    class FailingDisk(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 1000:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(min(size, 2000))

    with pytest.raises(UnreadableImageError, match="does not exist"):
        decode_content(tmp_path / "a.jpg")
    with pytest.raises(UnreadableImageError, match="Is a directory"):
        decode_content(tmp_path)
    monkeypatch.setattr(Path, "open", lambda *_: FailingDisk(encode_pixels(LARGE_IMAGE)))
    with pytest.raises(UnreadableImageError, match="Input/output error") as failure:
        decode_content(tmp_path / "a.jpg")
    assert "replace" not in str(failure.value)


@pytest.mark.parametrize(
    "error_type", [TypeError, ValueError, OSError, FileNotFoundError, cv2.error]
)
def test_load_propagates_internal_errors_unchanged(error_type):
    def scale_needed(*_):
        raise error_type("internal")

    with pytest.raises(error_type, match="internal"):
        list(
            map_in_threads(
                lambda record: images.load_image(record, scale_needed),
                [Record(encode_pixels(LARGE_IMAGE), BOXES)],
            )
        )


def test_out_of_memory_error_affects_only_its_image(tmp_path, monkeypatch):
    def transform(record):
        if record.name == "numpy":
            np.empty(2**60, np.uint8)
        if record.name == "opencv":
            cv2.resize(SMALL_IMAGE, (2**30, 2**30))
        return images.decode_image(record).shape

    records = [Record(SMALL_IMAGE, BOXES, name) for name in ("numpy", "opencv", "fine")]
    *errors, valid_shape, missing = map_in_threads(
        transform, [*records, Record(tmp_path / "a.jpg", BOXES)]
    )
    assert [type(error) for error in errors] == [PhotoError] * 2
    assert "not enough memory for opencv" in str(errors[1])
    assert (valid_shape, type(missing)) == (SMALL_IMAGE.shape, UnreadableImageError)

    content = encode_pixels(SMALL_IMAGE)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: np.empty(2**60, np.uint8))
    with pytest.raises(PhotoError, match="not enough memory"):
        decode_content(content)
