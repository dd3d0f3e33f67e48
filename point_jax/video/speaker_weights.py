"""Downloads, verifies and reads the weights of LR-ASD."""

import contextlib
import http.client
import os
import urllib.request
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.utils import files
from data_pipelines.utils.hashing import hash_bytes
from point_jax.models.torch_archive import MAX_ARCHIVE_BYTES
from point_jax.runtime import cache_directory

URL = (
    "https://raw.githubusercontent.com/Junhua-Liao/LR-ASD/"
    "1b6dcd2d8fc2895683de6508ec6294ec47d388ca/weight/finetuning_TalkSet.model"
)
URL_VARIABLE = "POINT_JAX_SPEAKER_URL"  # the address of a mirror
SHA256 = "6b4ef53694e874e96cf630198dc479c78aebb3993bbf166aee3d926dfe7d9342"
_TIMEOUT_SECONDS = 10


def read_local_weights(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(MAX_ARCHIVE_BYTES)


def download_weights() -> bytes:
    """Returns the content of the pinned file, from the cache if it is intact there.

    Raises:
        UserError: The download failed. The message is a clause for the caller to complete.
    """
    file = cache_directory.get_cache_directory("weights") / SHA256
    with contextlib.suppress(OSError):
        if _has_checksum(content := file.read_bytes()):
            return content
    try:
        url = os.environ.get(URL_VARIABLE) or URL
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(MAX_ARCHIVE_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"could not be downloaded ({type(error).__name__})") from error
    if not _has_checksum(content):
        raise UserError("were downloaded with the wrong checksum")
    with contextlib.suppress(OSError, UserError):  # ranking works without a cache
        files.write_atomically(file, [content], is_shared=True)
    return content


def _has_checksum(content: bytes) -> bool:
    return hash_bytes(content, length=len(SHA256)) == SHA256
