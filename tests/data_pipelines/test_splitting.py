"""Tests generated splits and the detection of leakage between splits."""

import collections
import re
from pathlib import Path

import pytest
from helpers import make_tiny_config, write_scenes

from data_pipelines.datasets.opening import ReadOptions, open_dataset
from data_pipelines.datasets.splitting import assign_groups, assign_splits
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Entry
from point_jax.experiments.comparison import compare_methods
from point_jax.scoring.evaluator import evaluate


def compute_splits(names, seed=0, pattern="", declared=()):
    entries = [
        Entry(Path(), Path(name), name, split=dict(declared).get(name, "")) for name in names
    ]
    assign_groups(entries, pattern)
    assign_splits(entries, seed)
    return {entry.name: entry.split for entry in entries}


def test_generated_splits_are_seeded_and_stable_when_images_are_added():
    names = [f"{n}.jpg" for n in range(2000)]
    splits = compute_splits(names)
    assert compute_splits(names[::-7]).items() <= splits.items()
    assert list(compute_splits([f"moved/{name}" for name in names]).values()) == list(
        splits.values()
    )
    assert splits != compute_splits(names, seed=1)
    sizes = collections.Counter(splits.values())
    assert sizes == pytest.approx({"train": 1400, "val": 300, "test": 300}, abs=60)


@pytest.mark.parametrize(
    ("name", "pattern"), [("game{}/{}.jpg", "(.*)/"), ("photo{}_jpg.rf.{}.jpg", "")]
)
def test_generated_splits_keep_groups_and_augmented_copies_together(name, pattern):
    splits = compute_splits(
        [name.format(group, n) for group in range(40) for n in range(5)], pattern=pattern
    )
    assert len(set(splits.values())) == 3
    assert all(len({splits[name.format(group, n)] for n in range(5)}) == 1 for group in range(40))


def test_missing_split_is_sampled_from_declared_train_split():
    declared = {f"{n}.jpg": "val" if n < 20 else "train" for n in range(200)}
    transitions = {
        (declared[name], split)
        for name, split in compute_splits(declared, declared=declared).items()
    }
    assert transitions == {("val", "val"), ("train", "train"), ("train", "test")}


def test_images_with_same_base_name_are_not_grouped():
    declared = {f"{split}/{n:04d}.jpg": split for split in ("train", "test") for n in range(200)}
    sizes = collections.Counter(compute_splits(declared, declared=declared).values())
    assert sizes == pytest.approx({"train": 170, "val": 30, "test": 200}, abs=12)


def test_generated_splits_are_compatible_with_stored_runs():
    splits = compute_splits([f"photos/{n}.jpg" for n in range(12)])
    assert (
        " ".join(splits.values())
        == "test train test train test train train train train train val train"
    )


def test_empty_split_error_suggests_working_seed(tmp_path):
    write_scenes(tmp_path, 3)
    with pytest.raises(UserError, match="or pass") as error_info:
        list(map(open_dataset(str(tmp_path)).get_split, ("train", "val", "test")))
    seed = int(re.findall(r"split_seed=(\d+)", str(error_info.value))[-1])
    assert len(open_dataset(str(tmp_path), ReadOptions(split_seed=seed)).splits) == 3


def test_open_dataset_rejects_identical_image_in_two_splits(tmp_path):
    scenes = write_scenes(tmp_path, 3, splits=True)
    (tmp_path / "photos/2.jpg").write_bytes(scenes[0].image)
    with pytest.raises(UserError, match=r"photos/0\.jpg \(train\) and photos/2\.jpg \(test\)"):
        open_dataset(str(tmp_path))


def test_evaluate_excludes_images_used_for_model_selection(tmp_path, offline):
    write_scenes(tmp_path, 9, splits=True)
    file = tmp_path / "boxes.csv"
    compare_methods(make_tiny_config({"data.path": str(file)}), tmp_path / "out", methods=["vip"])
    file.write_text(file.read_text().replace(",val", ",test"))
    results = evaluate(str(file), model=str(tmp_path / "out/vip"))
    assert results["images"] == 3
    assert "Left out 3 test images" in results["notes"][-1]
    with pytest.raises(UserError, match="not from a comparison on this data"):
        compare_methods(
            make_tiny_config({"data.path": str(file)}), tmp_path / "out", methods=["vip"]
        )
