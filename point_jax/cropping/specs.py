"""Parses what a crop should be: its aspect ratio, its size in pixels and its framing."""

import math
import re
from typing import Literal, NamedTuple, cast, get_args

import numpy as np

from data_pipelines.errors import UserError

Aspect = str | float | tuple[float, float]
Size = str | tuple[int, int]
Framing = Literal["largest", "upper_body", "head"]

_MAX_ASPECT = 100
_MAX_SIDE = 16_383  # WebP's limit
_MAX_SPEC_COUNT = 32
_ASPECT_SEPARATOR = re.compile("[:/xX×]")


class CropSpec(NamedTuple):
    """One requested crop.

    Attributes:
        ratio: Its width over its height.
        size: The width and height to resize it to, or None to retain the source's resolution.
        framing: How closely it frames the main person.
    """

    ratio: float
    size: tuple[int, int] | None = None
    framing: Framing = "largest"


def parse_aspect_ratio(aspect: Aspect) -> float:
    """Returns the width over the height of an aspect ratio such as "9:16", (9, 16) or 0.5625."""
    if isinstance(aspect, str) and re.fullmatch(r"\s*\d{3,} *[xX×] *\d{3,}\s*", aspect):
        ratio_text = re.sub(" *[xX×] *", ":", aspect.strip())
        raise UserError(
            f"The aspect ratio is {aspect!r}, which is a size in pixels. Give it as an image "
            f"crop's size, or write {ratio_text} for that shape at the source's resolution."
        )
    is_text = isinstance(aspect, str)
    sides = _ASPECT_SEPARATOR.split(str(aspect)) if is_text else np.ravel(aspect).tolist()
    try:
        width, height = map(float, sides if len(sides) > 1 else [*sides, 1])
        ratio = width / height
    except (ValueError, TypeError, ZeroDivisionError):
        ratio = math.nan
    if not 1 / _MAX_ASPECT <= ratio <= _MAX_ASPECT:
        raise UserError(
            f"The aspect ratio is {aspect!r}; write a width and a height such as 9:16, of which "
            f"neither is over {_MAX_ASPECT} times the other."
        )
    return ratio


def parse_size(size: Size) -> tuple[int, int]:
    """Returns the width and height of a size such as "1200x630" or (1200, 630)."""
    text = size if isinstance(size, str) else "x".join(map(str, np.ravel(size)))
    match = re.fullmatch(r"\s*([0-9]{1,9}) *[xX×] *([0-9]{1,9})\s*", text)
    width, height = map(int, match.groups()) if match else (0, 0)
    if not 0 < max(width, height) <= min(_MAX_SIDE, _MAX_ASPECT * min(width, height)):
        raise UserError(
            f"The size is {size!r}; write a width and a height in pixels, such as 1200x630, of "
            f"which neither is over {_MAX_SIDE} or over {_MAX_ASPECT} times the other."
        )
    return width, height


def parse_crop_spec(aspect: Aspect | None, size: Size | None, framing: str) -> CropSpec:
    """Returns one crop's spec. `size` implies the aspect ratio, which is otherwise 1:1."""
    if framing not in get_args(Framing):
        raise UserError(f"The framing is {framing!r}; write one of {', '.join(get_args(Framing))}.")
    ratio = 1 if aspect is None else parse_aspect_ratio(aspect)
    if size is None:
        return CropSpec(ratio, None, cast(Framing, framing))
    width, height = parse_size(size)
    if aspect is not None and abs(width - ratio * height) > max(ratio, 1) + 0.005 * width:
        raise UserError(f"The size {size!r} does not have the aspect ratio {aspect!r}; give one.")
    return CropSpec(width / height, (width, height), cast(Framing, framing))


def parse_crop_specs(aspects: str | None, sizes: str | None, framing: str) -> dict[str, CropSpec]:
    """Parses comma-separated `aspects` and `sizes`, and names each spec, as in 16x9 or 1200x630."""
    aspect_texts = ["1:1"] if aspects is None and sizes is None else _split_list(aspects)
    if len(aspect_texts) > 1 and not all(map(_ASPECT_SEPARATOR.search, aspect_texts)):
        raise UserError(
            f"--aspect is {aspects!r}, which is ambiguous. Write each ratio of a list with a "
            "colon, and decimals with a point, as in 1.91:1,4:5."
        )
    specs = {}
    for text in aspect_texts:
        spec = parse_crop_spec(text, None, framing)
        sides = [*_ASPECT_SEPARATOR.split(text), "1"][:2]
        specs["x".join(f"{float(side):g}" for side in sides)] = spec
    for text in _split_list(sizes):
        spec = parse_crop_spec(None, text, framing)
        name = "x".join(map(str, spec.size or ()))
        if specs.setdefault(name, spec) != spec:
            raise UserError(f"--aspect and --size would both write {name}; leave out one of them.")
    if len(specs) > _MAX_SPEC_COUNT:
        raise UserError(f"{len(specs)} crops are requested; the limit is {_MAX_SPEC_COUNT}.")
    return specs


def _split_list(text: str | None) -> list[str]:
    return [] if text is None else text.strip(", ").split(",")
