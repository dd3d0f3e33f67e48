"""Draws boxes on images, and arranges images in a grid."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from data_pipelines import images
from data_pipelines.boxes import Boxes, compute_intersection_areas, rescale_boxes
from data_pipelines.images.color import convert_to_srgb
from data_pipelines.records import Record
from data_pipelines.utils import paths

TOP1_COLOR, GROUND_TRUTH_COLOR = "#ff2d95", "#00e5ff"
FOREGROUND_COLOR, BACKGROUND_COLOR = "#ffffff", "#15171c"
GAP, CAPTION_HEIGHT = 6, 30
_TILE_SIZE, _COLUMN_COUNT = (448, 336), 3
_FONT_SIZE = 15


def draw_sample_grid(records: Sequence[Record]) -> Image.Image:
    """Draws images with their labelled boxes, so that a wrong box convention is easy to see."""
    tiles = []
    for record in records:
        image, boxes = make_thumbnail(record)
        canvas = ImageDraw.Draw(image)
        for box, important in zip(boxes.tolist(), record.is_important, strict=True):
            color, width = (GROUND_TRUTH_COLOR, 3) if important else (FOREGROUND_COLOR, 1)
            canvas.rectangle(box, outline=color, width=width)
        name = paths.escape_surrogates(record.name)[-50:]
        canvas.text(
            (4, 2),
            name,
            FOREGROUND_COLOR,
            load_font(),
            stroke_width=2,
            stroke_fill=BACKGROUND_COLOR,
        )
        tiles.append(image)
    return make_image_grid(tiles, "The people as they were read. Cyan: labelled important.")


def draw_ranked_boxes(image: Image.Image, boxes: Boxes, labels: Sequence[str]) -> None:
    """Draws `boxes`, which are ordered by rank, and those of their `labels` that do not overlap."""
    canvas = ImageDraw.Draw(image)
    size = max(_FONT_SIZE, max(image.size) // 50)
    for index, box in reversed(list(enumerate(boxes.tolist()))):
        color, width = (FOREGROUND_COLOR, size // 15) if index else (TOP1_COLOR, size // 5)
        canvas.rectangle(box, outline=color, width=width)
    font, occupied = load_font(size), np.zeros((0, 4))
    for index, (box, label) in enumerate(zip(boxes.tolist(), labels, strict=False)):
        length = canvas.textlength(label, font)
        left, top = min(box[0] + 1, image.width - length), max(box[1] - 1.2 * size, 0)
        area = np.array([[left, top, left + length, top + size]])
        if not compute_intersection_areas(area, occupied).any():
            color = FOREGROUND_COLOR if index else TOP1_COLOR
            canvas.text(
                (left, top), label, color, font, stroke_width=2, stroke_fill=BACKGROUND_COLOR
            )
            occupied = np.vstack([occupied, area])


def make_thumbnail(record: Record, size: tuple[int, int] = _TILE_SIZE) -> tuple[Image.Image, Boxes]:
    """Returns the image in sRGB, resized to fit within `size`, and its boxes at that scale."""
    loaded = images.load_image(record, lambda _, *full_size: min(np.divide(size, full_size)) / 2)
    thumbnail = ImageOps.contain(Image.fromarray(loaded.pixels), size)
    thumbnail = convert_to_srgb(thumbnail, loaded.color_space)
    return thumbnail, rescale_boxes(loaded.full_boxes, loaded.size, thumbnail.size)


def make_image_grid(tiles: Sequence[Image.Image], caption: str) -> Image.Image:
    """Lays out images in rows, with a caption below them."""
    width, height = _TILE_SIZE[0] + GAP, _TILE_SIZE[1] + GAP
    rows = math.ceil(len(tiles) / _COLUMN_COUNT)
    page_size = (_COLUMN_COUNT * width + GAP, rows * height + CAPTION_HEIGHT)
    page = Image.new("RGB", page_size, BACKGROUND_COLOR)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, _COLUMN_COUNT)
        padded = ImageOps.pad(tile, _TILE_SIZE, color=BACKGROUND_COLOR)
        page.paste(padded, (GAP + column * width, GAP + row * height))
    ImageDraw.Draw(page).text((GAP, rows * height + GAP), caption, FOREGROUND_COLOR, load_font())
    return page


@functools.cache
def load_font(size: int = _FONT_SIZE) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
