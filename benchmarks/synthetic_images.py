"""Synthetic JPEG files with boxes, which cost as much to decode as camera images do."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import scipy.io
from PIL import Image

from benchmarks.cases import Case
from data_pipelines.boxes import get_box_sizes


def write_noise_image(case: Case, work_directory: Path) -> Path:
    """Writes multi-scale noise at about 2.5 bits per pixel, unless it exists. Returns its path."""
    image_path = work_directory / "{}x{}.jpg".format(*case.image_size)
    if not image_path.exists():
        rng, (width, height) = np.random.default_rng(0), case.image_size
        pixels = np.full((height, width, 3), 128, np.float32)
        for cell_size, amplitude in ((64, 40), (8, 15), (1, 6)):
            noise = rng.standard_normal((height // cell_size, width // cell_size, 3), np.float32)
            pixels += amplitude * cv2.resize(noise, case.image_size)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(image_path, quality=90)
    return image_path


def generate_boxes(case: Case) -> np.ndarray:
    """Returns boxes of standing people, whose heights are 0.2 to 0.5 of the image's."""
    rng = np.random.default_rng(0)
    sizes = rng.uniform(0.2, 0.5, (case.person_count, 1)) * case.image_size[1] * [0.4, 1]
    corners = rng.random((case.person_count, 2)) * (case.image_size - sizes)
    return np.hstack([corners, corners + sizes])


def write_ncaa_dataset(case: Case, work_directory: Path, split_sizes: dict[str, int]) -> str:
    """Writes `split_sizes[split]` copies of the image in the NCAA layout. Returns the root."""
    root = work_directory / "-".join(
        map(str, ["data", *case.image_size, case.person_count, *split_sizes.values()])
    )
    if not root.exists():
        boxes = generate_boxes(case)
        rects = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        people = [{"rect": rect, "label": int(index == 0)} for index, rect in enumerate(rects)]
        entry = {"width": case.image_size[0], "Height": case.image_size[1], "player": people}
        for split, image_count in split_sizes.items():
            (root / "Images" / split).mkdir(parents=True)
            for index in range(image_count):
                (root / "Images" / split / f"{index}.jpg").hardlink_to(
                    write_noise_image(case, work_directory)
                )
        splits = {
            split: [entry | {"name": f"{index}.jpg"} for index in range(split_sizes[split])]
            for split in split_sizes
        }
        scipy.io.savemat(root / "annotations.mat", splits)
    return str(root)


def write_csv_dataset(case: Case, work_directory: Path, image_count: int) -> str:
    """Writes copies of the image with distinct trailing bytes, and a CSV. Returns the root."""
    root = work_directory / f"photos-{image_count}"
    root.mkdir(parents=True)
    content, boxes = write_noise_image(case, work_directory).read_bytes(), generate_boxes(case)
    rects = np.hstack([boxes[:, :2], get_box_sizes(boxes)]).round(1).tolist()
    with (root / "boxes.csv").open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "x", "y", "width", "height", "important"])
        for image_index in range(image_count):
            (root / f"{image_index}.jpg").write_bytes(content + str(image_index).encode())
            writer.writerows(
                [f"{image_index}.jpg", *rect, int(not index)] for index, rect in enumerate(rects)
            )
    return str(root)


def write_portraits_image(case: Case, work_directory: Path) -> Path:
    """Writes the noise image with three real portraits for a detector. Returns its path."""
    image_path = work_directory / "portraits-{}x{}.jpg".format(*case.image_size)
    if not image_path.exists():
        image = Image.open(write_noise_image(case, work_directory))
        portrait = Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg"))
        third = image.width // 3
        for index, side in enumerate((third // 2, third, third * 2 // 3)):
            image.paste(portrait.resize((side, side * 6 // 5)), (index * third, image.height // 3))
        image.save(image_path, quality=90)
    return image_path


def write_portraits_directory(cases: Sequence[Case], work_directory: Path, image_count: int) -> str:
    """Writes the cases' portrait images cyclically, with distinct trailing bytes."""
    root = work_directory / f"portraits-{image_count}"
    root.mkdir(parents=True)
    contents = itertools.cycle(
        write_portraits_image(case, work_directory).read_bytes() for case in cases
    )
    for index in range(image_count):
        (root / f"{index}.jpg").write_bytes(next(contents) + str(index).encode())
    return str(root)
