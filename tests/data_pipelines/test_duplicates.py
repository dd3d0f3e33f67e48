"""Tests that duplicates and near-duplicates share a split, and that stored splits are stable."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_noise_image, make_tiny_config
from PIL import Image

from data_pipelines.datasets import cache, duplicates
from data_pipelines.datasets.opening import ReadOptions, open_dataset
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Entry
from data_pipelines.records import SPLITS, StoredSplits
from point_jax.scoring.evaluator import evaluate
from point_jax.training.run import train

# Without grouping, N.jpg hashes to: test, train, test, train, test, 5 × train, val, train.
NAMES = [f"{index}.jpg" for index in range(12)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "get_root_directory", lambda: tmp_path / "cache")


def write_frame(name, scene, offset=0, size=(160, 120)):
    """Writes a view of a smooth random `scene`, panned by `offset` pixels."""
    panorama = Image.fromarray(make_noise_image(9, 24, scene)).resize(
        (320, 120), Image.Resampling.BICUBIC
    )
    panorama.crop((offset, 0, offset + 160, 120)).resize(size).save(name)


def write_labels(names, extra_rows=()):
    rows = [f"{name},{x},10,20,40,{int(x == 10)}" for name in names for x in (10, 50)]
    Path("labels.csv").write_text(
        "\n".join(["image,x,y,width,height,important", *rows, *extra_rows])
    )
    return "labels.csv"


def get_splits(names, group_pattern="", **arguments):
    dataset = open_dataset(
        write_labels(names), ReadOptions(group_pattern=group_pattern), **arguments
    )
    return {name: split for split, records in dataset.splits.items() for name in records.names}


def test_near_duplicates_share_split_without_moving_other_images():
    for index, name in enumerate(NAMES):
        write_frame(name, scene=0, offset=2 * index)
    others = [f"other/{name}" for name in NAMES]
    Path("other").mkdir()
    for scene, name in enumerate(others, 1):
        write_frame(name, scene)
    splits = get_splits([*NAMES, *others])
    assert len({splits[name] for name in NAMES}) == 1
    ungrouped_splits = get_splits(NAMES, group_pattern=".*")
    assert len(set(ungrouped_splits.values())) == 3
    assert [splits[name] for name in others] == [ungrouped_splits[name] for name in NAMES]


@pytest.mark.parametrize("is_exact", [True, False])
def test_new_duplicate_inherits_split_of_original(is_exact):
    write_frame("4.jpg", scene=0)
    assert get_splits(["4.jpg"]) == {"4.jpg": "test"}
    write_frame("1.jpg", scene=0, size=(160, 120) if is_exact else (120, 90))
    assert get_splits(["1.jpg", "4.jpg"]) == {"1.jpg": "test", "4.jpg": "test"}


def test_merged_duplicate_groups_move_only_toward_train_split():
    write_frame("0.jpg", scene=0, offset=0)
    write_frame("1.jpg", scene=0, offset=16)
    assert get_splits(NAMES[:2]) == {"0.jpg": "test", "1.jpg": "train"}
    for index in range(2, 9):
        write_frame(NAMES[index], scene=0, offset=2 * (index - 1))
    assert set(get_splits(NAMES[:9]).values()) == {"train"}
    assert set(get_splits(NAMES[:2]).values()) == {"train"}


def test_find_similar_pairs_spans_connected_components(monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK_ROWS", 7)
    rng = np.random.default_rng(0)
    scenes = rng.integers(0, 10, 60)
    cells = rng.uniform(0, 255, (10, 12, 12, 3))[scenes] + rng.normal(0, 9, (60, 12, 12, 3))
    pairs = list(duplicates.find_similar_pairs(cells))
    assert all(scenes[first] == scenes[second] for first, second in pairs)
    assert len(pairs) == len(scenes) - len(set(scenes))


def test_cache_files_have_owner_only_permissions():
    for scene, name in enumerate(NAMES[:3]):
        write_frame(name, scene)
    get_splits(NAMES[:3])
    for directory in Path("cache").glob("point_*"):
        assert not directory.stat().st_mode & 0o077
    copies = [
        file for file in Path("cache").rglob("*") if file.is_file() and file.stat().st_size > 2000
    ]
    assert len(copies) >= 2
    assert not any(file.stat().st_mode & 0o077 for file in copies)


@pytest.fixture
def clip_labels_file():
    """An annotation file in which images 0 to 3 are frames of one clip."""
    for index, name in enumerate(NAMES):
        write_frame(name, scene=max(index, 3), offset=index)
    return write_labels(NAMES)


def run_training(step_count):
    return train(
        make_tiny_config({"data.path": "labels.csv", "train.steps": step_count}), Path("run")
    )


@pytest.mark.slow
def test_train_resumes_legacy_run_without_duplicate_grouping(clip_labels_file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(duplicates.DuplicateIndex, "_find_pairs", lambda _: ())
        assert run_training(1)["images"] == 3
    os.remove("run/splits.json")
    shutil.rmtree("cache")
    assert len(open_dataset(clip_labels_file).get_split("test")) == 5
    assert evaluate(clip_labels_file, model="run")["images"] == 3
    assert run_training(2)["images"] == 3


@pytest.mark.slow
def test_train_resumes_with_stored_splits_after_cache_deletion(clip_labels_file):
    get_splits(NAMES[1:])  # assigns the clip to the split of 1.jpg
    write_labels(NAMES)
    assert run_training(1)["images"] == 1
    assert json.loads(Path("run/splits.json").read_text()) == {"0.jpg": "train", "2.jpg": "train"}
    shutil.rmtree("cache")
    assert run_training(2)["images"] == 1
    other_annotations = StoredSplits("another digest", {})
    assert set(get_splits(NAMES, stored_splits=other_annotations).values()) == set(SPLITS)


@pytest.mark.slow
def test_train_suggests_init_from_when_reader_fix_changes_run_data(clip_labels_file, monkeypatch):
    write_labels(NAMES, ["5.jpg,10.5,10,20,40,0"])
    with monkeypatch.context() as patch:
        patch.setattr(Entry, "merge_conflicts", lambda _: 0)
        run_training(1)
    os.remove("run/splits.json")
    with pytest.raises(UserError, match=r"1 boxes that repeat an important.*init_from=run"):
        run_training(2)
