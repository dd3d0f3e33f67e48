"""Shared test helpers: tiny models, synthetic images and datasets in MATLAB's format."""

import io
import json
import os
import re
import time
from pathlib import Path

import huggingface_hub
import jax
import matplotlib.cbook
import numpy as np
import pytest
import scipy.io
from PIL import Image

from data_pipelines.datasets.synthetic import generate_scene
from data_pipelines.errors import UserError
from data_pipelines.inputs import Batch
from point_jax.config import ModelSettings, default_config, overridden
from point_jax.detectors import yunet
from point_jax.models.build import build_model
from point_jax.runtime import hub, parallel

TINY_CONFIG_VALUES = {
    "model.trunk": "resnet18",
    "model.weights": "random",
    "model.dtype": "float32",
    "model.trunk_width": 4,
    "model.stages": 1,
    "model.patch_size": 16,
    "model.frame_size": 32,
    "model.location_widths": (2, 3, 4),
    "model.person_widths": (6, 6),
    "model.event_width": 4,
    "model.width": 8,
    "model.submodules": 2,
    "model.classifier_width": 6,
    "personrank.trunk": "resnet18",
    "personrank.weights": "random",
    "personrank.trunk_width": 8,
    "personrank.stages": 1,
    "personrank.patch_size": 16,
    "eval.chunk": 16,
}


def make_tiny_config(values=None):
    return overridden(default_config(), TINY_CONFIG_VALUES | (values or {}))


def build_training_model(config, platform="cpu"):
    """Builds the Flax module for `config` with the arguments that training uses."""
    return build_model(ModelSettings(**config.model), platform, parallel.AXIS)


def make_random_batch(counts, people, seed=0, features="patches"):
    """Returns a batch in which image i has `counts[i]` valid people, padded to `people`.

    The padding holds random values too. The first person of each image is labeled important.
    """
    rng = np.random.default_rng(seed)
    transform = build_training_model(
        make_tiny_config({"model.features": features})
    ).features.transform
    inputs = []
    for _ in counts:
        corners = rng.uniform(0, 16, (people, 2))
        boxes = np.hstack([corners, corners + rng.uniform(2, 16, (people, 2))])
        inputs.append(transform("body")(rng.integers(0, 256, (32, 32, 3), np.uint8), boxes))
    images, person_arrays = jax.tree.map(lambda *rows: np.stack(rows), *inputs)
    mask = np.arange(people) < np.array(counts)[:, None]
    return Batch(
        images=images,
        people=person_arrays | {"seed": rng.integers(2**32, size=mask.shape, dtype=np.uint32)},
        mask=mask,
        labels=np.where(mask, np.arange(people) == 0, rng.random(mask.shape) < 0.5),
    )


def assert_trees_close(actual, expected, tolerance=1e-5):
    def assert_leaf_close(path, actual_leaf, expected_leaf):
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, tolerance, tolerance, equal_nan=False, err_msg=str(path)
        )

    jax.tree.map_with_path(assert_leaf_close, actual, expected)


def encode_pixels(pixels, file_format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, **options)
    return file.getvalue()


def make_noise_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def make_mat_entry(rects, labels, image=None, size=(64, 48), event=1):
    """Returns one annotated image in the form that `write_dataset` takes."""
    people = [(rect, label, event) for rect, label in zip(rects, labels, strict=True)]
    return {
        "image": image or encode_pixels(make_noise_image(48, 64)),
        "size": size,
        "people": people,
    }


def make_scene_entries(split, count):
    scenes = [generate_scene(split, index) for index in range(count)]
    return [
        make_mat_entry(
            np.hstack([scene.boxes[:, :2], scene.boxes[:, 2:] - scene.boxes[:, :2]]),
            scene.labels.astype(np.uint8),
            scene.image,
            size=(256, 192),
            event=1 + index % 2,
        )
        for index, scene in enumerate(scenes)
    ]


def write_dataset(root, splits, layout="ncaa"):
    image_directory, height_field, people_field = {
        "ncaa": ("Images", "Height", "player"),
        "ms": ("images", "height", "Face"),
    }[layout]

    def make_struct_array(fields, rows):
        array = np.empty((1, len(rows)), [(field, object) for field in fields])
        for index, row in enumerate(rows):
            array[0, index] = row
        return array

    content = {}
    for split, entries in splits.items():
        (root / image_directory / split).mkdir(parents=True, exist_ok=True)
        rows = []
        for number, entry in enumerate(entries, 1):
            file = root / image_directory / split / f"{number:04d}.jpg"
            if not file.exists():
                file.write_bytes(entry["image"])
            person_structs = make_struct_array(("rect", "label", "eventLabel"), entry["people"])
            rows.append((file.name, *entry["size"], person_structs))
        content[split] = make_struct_array(("name", "width", height_field, people_field), rows)
    (root / "data").mkdir(exist_ok=True)
    scipy.io.savemat(root / "data" / "annotations.mat", content)
    return root


def load_jsonl(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def write_tiny_config(directory, values):
    """Writes a config file equivalent to `make_tiny_config(values)`, and returns its path."""
    (file := directory / "tiny.py").write_text(
        "from point_jax.config import default_config, overridden\n"
        f"def get_config(): return overridden(default_config(), {TINY_CONFIG_VALUES | values!r})\n"
    )
    return file


def read_doc_examples(page):
    """Returns the Python code blocks of the docs page `page`, keyed by section heading."""
    sections = (Path(__file__).parents[1] / "docs" / page).read_text().split("\n## ")[1:]
    blocks = {s.splitlines()[0]: re.findall(r"```python\n(.*?)```", s, re.DOTALL) for s in sections}
    return {heading: "\n".join(code) for heading, code in blocks.items() if code}


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def write_scenes(directory, count, splits=False):
    """Writes `count` synthetic scenes to photos/N.jpg and boxes.csv, and returns the scenes."""
    (directory / "photos").mkdir(parents=True, exist_ok=True)
    scenes = [generate_scene("train", index) for index in range(count)]
    rows = ["image,x,y,width,height,important,id" + ",split" * splits]
    for index, scene in enumerate(scenes):
        (directory / f"photos/{index}.jpg").write_bytes(scene.image)
        split = f",{('train', 'val', 'test')[index % 3]}" * splits
        for person_index, ((x, y, right, bottom), label) in enumerate(
            zip(scene.boxes, scene.labels, strict=True)
        ):
            box = f"{x},{y},{right - x},{bottom - y}"
            rows.append(f"photos/{index}.jpg,{box},{label:d},00{person_index}{split}")
    (directory / "boxes.csv").write_text("\n".join(rows) + "\n")
    return scenes


def make_portrait_image():
    """Returns a real image with one large portrait in the center and a small one at the left."""
    portrait = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    image = Image.new("RGB", (900, 500), "grey")
    image.paste(portrait.resize((400, 470)), (300, 30))
    image.paste(portrait.resize((170, 200)), (30, 300))
    return image


def get_shared_file(name):
    """Returns a file of the directory `shared` beside the checkout. Skips the test without it."""
    file = Path(__file__).parents[2] / "shared" / name
    if not file.exists():
        pytest.skip(f"{name} is not available")
    return file


def get_yunet_file():
    """Returns the path of the YuNet weights, local or downloaded. Skips the test if unavailable."""
    local_file = Path(__file__).parents[2] / "shared" / "models" / yunet.MODEL_FILE
    try:
        return str(
            local_file
            if local_file.exists()
            else hub.download_file(yunet.WEIGHTS, yunet.MODEL_FILE)
        )
    except UserError:
        pytest.skip("YuNet cannot be downloaded")


def require_hub_weights(weights):
    """Returns the repository name and revision of `weights`, after downloading them."""
    name, revision = weights.split("@")
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors", revision=revision)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        skip_unless_ci(f"{name} cannot be downloaded")
    return name, revision


def skip_unless_ci(reason):
    """Skips the test. Under CI it fails the test instead, so that no coverage is lost silently."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
