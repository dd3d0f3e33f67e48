"""Repairs a JPEG that lacks only its end-of-image marker, as some phones' panoramas do."""

import io
import re

from PIL import Image

from data_pipelines.utils.hashing import hash_bytes

EOI_MARKER = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_BETWEEN_SCANS = (b"\xff\xc4", b"\xff\xdb", b"\xff\xdd", _START_OF_SCAN)
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the excluded codes occur within a scan
_COEFFICIENTS = 64
# Filler that changes every pixel decoded from it, whichever restart marker the decoder expects.
_NOISE = bytes(range(254, 0, -1))
_FILLER = _NOISE + b"".join(bytes([0xFF, restart]) + _NOISE for restart in range(0xD0, 0xD8))


def repair_missing_eoi(content: bytes) -> bytes | None:
    """Returns the JPEG with an EOI marker after its last scan, or None if it is truncated.

    The decoder fills in any data that is missing before the marker. The file is complete if every
    scan is present, and if appending data to the last one changes no pixel.
    """
    file = io.BytesIO(content)
    image = Image.open(file)
    first_scan = content.rfind(_START_OF_SCAN, 0, file.tell())  # Pillow stops after its header
    coefficients, end = _parse_scans(content, first_scan, "progressive" in image.info)
    if coefficients < _COEFFICIENTS * len(image.getbands()):
        return None
    scans = content[:end].rstrip(b"\xff")
    repaired, padded = scans + EOI_MARKER, scans + _FILLER + EOI_MARKER
    return repaired if _hash_pixels(repaired) == _hash_pixels(padded) else None


def _parse_scans(content: bytes, start: int, progressive: bool) -> tuple[int, int]:
    """Returns the number of complete coefficients per block, and the scans' end offset."""
    coefficients = 0
    while content[start : start + 2] in _BETWEEN_SCANS:
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        if not start + 4 < end <= len(content):
            break
        if content.startswith(_START_OF_SCAN, start):
            components = content[start + 4]
            first, last, precision = content[end - 3 : end]
            if not progressive:
                coefficients += components * _COEFFICIENTS
            elif precision & 0xF == 0:  # down to the lowest bit
                coefficients += components * (last - first + 1)
        marker = _MARKER.search(content, end)
        start = marker.start() if marker else len(content)
    return coefficients, start


def _hash_pixels(content: bytes) -> str:
    return hash_bytes(Image.open(io.BytesIO(content)).tobytes())
