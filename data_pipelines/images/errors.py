"""Converts failures to read or decode an image into errors that name the file and the fix."""

import contextlib
import errno
import functools
import struct
from collections.abc import Iterator

from PIL import Image, ImageCms

from data_pipelines.errors import PhotoError, UnreadableImageError

MAX_PIXELS = 200_000_000
# Pillow's limit is process-wide, and would reject the largest images of phone cameras.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# What Pillow raises on a corrupt file.
PILLOW_DECODE_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError),
    *(ArithmeticError, struct.error, ImageCms.PyCMSError),
)


@contextlib.contextmanager
def translate_decode_errors(image_name: str) -> Iterator[None]:
    """Converts Pillow's exceptions into a `PhotoError` that names `image_name`.

    Wrap only calls to Pillow in it, or a bug in this package would be reported as a corrupt image.
    """
    try:
        yield
    except Image.DecompressionBombError:
        raise make_size_error(image_name) from None
    except Image.UnidentifiedImageError:
        raise make_format_error(image_name) from None
    except PILLOW_DECODE_ERRORS as error:
        # Pillow's own errors have no errno. EINVAL comes from seeking to a corrupt offset.
        is_system_error = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_system_error or isinstance(error, TimeoutError | ConnectionError):
            raise make_read_error(image_name, error) from None
        cause = str(error).strip()
        raise PhotoError(f"{image_name} cannot be decoded ({cause}); replace the file.") from None


def make_read_error(path: object, error: Exception) -> UnreadableImageError:
    """Returns the error for an image that the system could not find or read."""
    if isinstance(error, FileNotFoundError):
        return UnreadableImageError(f"{path} does not exist; check the path.")
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return UnreadableImageError(
        f"{path} cannot be read ({cause}); check its permissions and its disk, and try again."
    )


def make_size_error(image_name: str) -> PhotoError:
    return PhotoError(
        f"{image_name} has more than {MAX_PIXELS // 10**6} megapixels, the limit; scale it down."
    )


def make_format_error(image_name: str) -> PhotoError:
    hint = "" if register_heic_reader() else ' For HEIC, install "point_jax[heic]".'
    return PhotoError(f"{image_name} is not an image; replace it with a JPEG or PNG.{hint}")


@functools.cache
def register_heic_reader() -> bool:
    """Registers Pillow's HEIC plugin. Returns False if that optional package is not installed."""
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True
