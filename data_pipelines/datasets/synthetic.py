"""The built-in synthetic scenes: crowds in which one shirt differs from all the others.

Both colors, and everyone's size and position, come from the same distributions, so a model must
compare people to find the important one. Most of the others have a yaw that points at that person.
The yaw is not rendered, so the pixels do not reveal it.
"""

import io

import numpy as np
from PIL import Image, ImageDraw

from data_pipelines.records import Record

SPLIT_SIZES = {"train": 2000, "val": 200, "test": 400}
DIGEST = "13a5599efbce3185"  # identifies the scenes in runs; change it when the images change
SYNTHETIC_MODEL_WARNING = (
    "This model was trained on the built-in synthetic scenes, so its scores on real images mean "
    "nothing."
)

SHIRT_COLORS = ((214, 48, 49), (36, 99, 214), (250, 208, 44), (32, 168, 84))
_SKIN_COLORS = ((255, 219, 178), (224, 172, 125), (168, 116, 76), (110, 72, 46))
_WIDTH, _HEIGHT, _COLUMNS, _ROWS = 256, 192, 6, 3
_MIN_PEOPLE, _MAX_PEOPLE = 5, 10
_WATCHING_PROBABILITY, _YAW_NOISE = 0.8, 10


def generate_scene(split: str, index: int) -> Record:
    """Generates a scene, deterministically from `split` and `index`."""
    rng = np.random.default_rng([list(SPLIT_SIZES).index(split), index])
    count = rng.integers(_MIN_PEOPLE, _MAX_PEOPLE + 1)
    labels = np.arange(count) == rng.integers(count)
    majority, outlier = rng.choice(len(SHIRT_COLORS), 2, replace=False)

    # One person per grid cell, so that nobody is occluded.
    cell = np.array([_WIDTH / _COLUMNS, _HEIGHT / _ROWS])
    row, column = np.divmod(rng.choice(_COLUMNS * _ROWS, count, replace=False), _COLUMNS)
    sizes = rng.uniform(0.6, 0.95, (count, 1)) * [cell[1] * 0.5, cell[1]]
    corners = np.stack([column, row], axis=1) * cell + rng.random((count, 2)) * (cell - sizes)
    boxes = np.hstack([corners, corners + sizes]).round()

    image = Image.new("RGB", (_WIDTH, _HEIGHT), tuple(rng.integers(170, 215, 3).tolist()))
    canvas = ImageDraw.Draw(image)
    for box, important in zip(boxes, labels, strict=True):
        shirt = np.add(SHIRT_COLORS[outlier if important else majority], rng.integers(-5, 6, 3))
        skin = _SKIN_COLORS[rng.integers(len(_SKIN_COLORS))]
        draw_person(canvas, box, tuple(shirt.tolist()), skin)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=92)
    name = f"{split}/{index:04d}.jpg"
    return Record(file.getvalue(), boxes, name, labels, yaw=_sample_yaws(boxes, labels, rng))


def _sample_yaws(boxes: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns each person's yaw in degrees. Depth is inversely proportional to box height."""
    x = (boxes[:, 0] + boxes[:, 2]) / 2 / _WIDTH
    depth = 0.25 * _HEIGHT / (boxes[:, 3] - boxes[:, 1])
    target_yaws = np.degrees(np.arctan2(x[labels] - x, depth - depth[labels]))
    is_watching = ~labels & (rng.random(len(boxes)) < _WATCHING_PROBABILITY)
    watching_yaws = rng.normal(target_yaws, _YAW_NOISE)
    return np.where(is_watching, watching_yaws, rng.uniform(-180, 180, len(boxes)))


def draw_person(
    canvas: ImageDraw.ImageDraw,
    box: np.ndarray,
    shirt: tuple[int, ...],
    skin: tuple[int, ...] = _SKIN_COLORS[0],
) -> None:
    def to_pixels(*fractions: float) -> list[float]:
        return (np.tile(box[:2], 2) + np.tile(box[2:] - box[:2], 2) * fractions).tolist()

    trousers = (58, 58, 66)
    canvas.rectangle(to_pixels(0.2, 0.6, 0.44, 1), trousers)
    canvas.rectangle(to_pixels(0.56, 0.6, 0.8, 1), trousers)
    canvas.rounded_rectangle(to_pixels(0, 0.24, 1, 0.66), radius=4, fill=shirt)
    canvas.ellipse(to_pixels(0.25, 0, 0.75, 0.25), skin)
