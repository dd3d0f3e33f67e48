"""Synthetic clips in which the key actor's motion determines the event.

All people move at the same speed. The others oscillate, while the key actor moves steadily up,
down, left or right, which is the event. Neither appearance nor the first frame identifies the key
actor.
"""

import csv
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from data_pipelines.datasets import synthetic

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
FRAME_SIZE, FRAME_COUNT, PERSON_COUNT = (256, 192), 6, 5
_PERSON_SIZE, _STEP_PIXELS = np.array([14, 28]), 4
_CELL_SIZE, _COLUMN_COUNT, _ROW_COUNT = 64, 4, 3


def generate_boxes(
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "frames people 4"], int, str]:
    """Returns a clip's boxes, the index of the key actor, and the event."""
    row, column = np.divmod(
        rng.choice(_COLUMN_COUNT * _ROW_COUNT, PERSON_COUNT, replace=False), _COLUMN_COUNT
    )
    centers = (
        np.column_stack([column, row]) + rng.uniform(0.45, 0.55, (PERSON_COUNT, 2))
    ) * _CELL_SIZE
    headings = rng.choice(list(DIRECTIONS), PERSON_COUNT)
    actor_index = int(rng.integers(PERSON_COUNT))
    periods = rng.integers(1, 3, PERSON_COUNT)  # the number of steps between reversals
    periods[actor_index] = FRAME_COUNT
    signs = (-1) ** (np.arange(FRAME_COUNT - 1)[:, None] // periods)
    distances = _STEP_PIXELS * np.vstack([np.zeros(PERSON_COUNT), signs.cumsum(axis=0)])
    distances -= distances.mean(axis=0) / 2
    trajectories = centers + distances[..., None] * np.array(
        [DIRECTIONS[name] for name in headings]
    )
    return (
        np.dstack([trajectories - _PERSON_SIZE / 2, trajectories + _PERSON_SIZE / 2]),
        actor_index,
        str(headings[actor_index]),
    )


def write_clips(output_directory: Path, clip_counts: dict[str, int], seed: int = 0) -> Path:
    """Writes `clip_counts[split]` clips for each split, as images and a CSV. Returns its path."""
    rng = np.random.default_rng(seed)
    rows: list[list[object]] = [
        ["image", "x", "y", "width", "height", "important", "event", "group", "split"]
    ]
    for split, clip_count in clip_counts.items():
        (output_directory / split).mkdir(parents=True)
        for clip_index in range(clip_count):
            boxes, actor_index, event = generate_boxes(rng)
            shirt_colors = rng.integers(30, 230, (PERSON_COUNT, 3)).tolist()
            for frame_index, frame_boxes in enumerate(boxes):
                name = f"{split}/{clip_index}-{frame_index}.jpg"
                image = Image.new("RGB", FRAME_SIZE, "lightgrey")
                # Row order must not reveal the tracks.
                for person_index in rng.permutation(PERSON_COUNT):
                    box = frame_boxes[person_index]
                    synthetic.draw_person(
                        ImageDraw.Draw(image), box, tuple(shirt_colors[person_index])
                    )
                    label_fields = [
                        int(person_index == actor_index),
                        event,
                        f"{split} {clip_index}",
                        split,
                    ]
                    rows.append([name, *box[:2].round(1), *_PERSON_SIZE, *label_fields])
                image.save(output_directory / name, quality=90)
    with (output_directory / "clips_people.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return output_directory / "clips_people.csv"
