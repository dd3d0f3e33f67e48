"""Draws rankings on their images."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from data_pipelines import images
from data_pipelines.boxes import get_box_centers, get_box_sizes
from data_pipelines.images.drawing import (
    BACKGROUND_COLOR,
    CAPTION_HEIGHT,
    FOREGROUND_COLOR,
    GAP,
    GROUND_TRUTH_COLOR,
    draw_ranked_boxes,
    load_font,
    make_image_grid,
    make_thumbnail,
)
from data_pipelines.records import Record
from point_jax.results import Ranking, format_captions

_CORRECT_COLOR, _INCORRECT_COLOR = "#2ecc71", "#ff5252"
_LABELLED_RANK_COUNT, _TILE_SIZE = 5, 168


def draw_ranking_grid(
    records: Sequence[Record], rankings: Sequence[Ranking], title: str
) -> Image.Image:
    """Draws a grid of images with their ranked boxes."""
    tiles = [_draw_ranking(*pair) for pair in zip(records, rankings, strict=True)]
    legend = "Pink: ranked first, with its probability. Cyan frame: labelled important."
    return make_image_grid(tiles, f"{title}. {legend}")


def draw_top1_grid(
    records: Sequence[Record], rankings: Mapping[str, Sequence[Ranking]]
) -> Image.Image:
    """Draws a row for each image: the image itself, then the person each method ranks first."""
    step = _TILE_SIZE + GAP
    left = _TILE_SIZE * 3 // 2 + 2 * GAP
    size = (left + max(len(rankings), 4) * step, len(records) * step + 2 * CAPTION_HEIGHT)
    page = Image.new("RGB", size, BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(page)
    for column, name in enumerate(rankings):
        canvas.text((left + column * step, GAP), name[-20:], FOREGROUND_COLOR, load_font())
    for row, record in enumerate(records):
        image = Image.fromarray(images.decode_image(record))
        top = CAPTION_HEIGHT + row * step
        thumbnail, boxes = make_thumbnail(record, (left - 2 * GAP, _TILE_SIZE))
        for box in boxes[record.is_important]:
            ImageDraw.Draw(thumbnail).rectangle(box.tolist(), outline=GROUND_TRUTH_COLOR, width=2)
        page.paste(thumbnail, (GAP, top))
        for column, method_rankings in enumerate(rankings.values()):
            ranking = method_rankings[row]
            first = np.lexsort((record.is_important, -ranking.logits))[0]  # a tie counts as wrong
            color = _CORRECT_COLOR if record.is_important[first] else _INCORRECT_COLOR
            tile = _draw_close_up(image, ranking.boxes[[first]], color)
            page.paste(tile, (left + column * step, top))
    caption = (
        "Cyan: labelled important. Beside it, whom each method picks: green is right, red is wrong."
    )
    canvas.text((GAP, page.height - CAPTION_HEIGHT + GAP), caption, FOREGROUND_COLOR, load_font())
    return page


def _draw_close_up(image: Image.Image, box: np.ndarray, color: str) -> Image.Image:
    side = 1.6 * get_box_sizes(box).max()
    corner = get_box_centers(box)[0] - side / 2
    tile = image.crop((*corner, *corner + side)).resize((_TILE_SIZE, _TILE_SIZE))
    tile_box = (box[0] - np.tile(corner, 2)) * _TILE_SIZE / side
    ImageDraw.Draw(tile).rectangle(tile_box.tolist(), outline=color, width=3)
    return tile


def _draw_ranking(record: Record, ranking: Ranking) -> Image.Image:
    image, boxes = make_thumbnail(record)
    canvas = ImageDraw.Draw(image)
    for box in boxes[record.is_important]:
        padded_box = box + np.array([-4, -4, 4, 4])
        canvas.rectangle(padded_box.tolist(), outline=GROUND_TRUTH_COLOR, width=2)
    draw_ranked_boxes(image, boxes[ranking.order], format_captions(ranking)[:_LABELLED_RANK_COUNT])
    return image
