"""Tests that the splits declared by a dataset are used, in every annotation format."""

import json

import pytest
from upath import UPath

from data_pipelines.errors import UserError
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from data_pipelines.utils import paths

PERSON_IS_IMPORTANT = ClassSelection(important=["person"])
NAMES_YAML = "names: [person]\n"
HEADER = "image,x,y,width,height,important\n"
SPLIT_BY_DIRECTORY = {"a": "train", "b": "val", "c": "test"}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text.replace("ROOT", str(root)))


def write_yolo(root, pattern, directories="abcd"):
    """Writes a YOLO dataset in which every directory has an image with the same file name."""
    for directory in directories:
        image_name = pattern.format(directory)
        label_name = image_name.replace("images", "labels").replace(".jpg", ".txt")
        write_files(root, {image_name: "", label_name: "0 .5 .5 .2 .4"})


def read_splits(path, classes=PERSON_IS_IMPORTANT):
    return {entry.name: entry.split for entry in read_annotations(path, classes).entries}


def make_split_lists(line_template, *names):
    return {
        name: line_template.format(directory) for name, directory in zip(names, "abc", strict=True)
    }


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        ("images/{}/0.jpg", {"data.yaml": "train: images/a\nval: images/b/\ntest: ./images/c"}),
        ("images/{}/0.jpg", {"my.yaml": "train: [images/a]\nvalid:\n- images/b\ntest: images\\c"}),
        ("{}/images/0.jpg", {"data.yaml": "train: ../a/images\nval: ../b/images\ntest: ../c"}),
        ("set/images/{}/0.jpg", {"data.yaml": "path: set/images\ntrain: a\nval: b\ntest: c"}),
        (
            "images/{}/0.jpg",
            {"data.yaml": "path: /gone\ntrain: images/a\nval: /gone/images/b\ntest: ROOT/images/c"},
        ),
        (
            "images/{}/0.jpg",
            {"data.yaml": "train: x.txt\nval: lists/y.txt\ntest: [z.txt]"}
            | make_split_lists("./images/{}/0.jpg\r\n", "x.txt", "lists/y.txt", "z.txt"),
        ),
        (
            "images/{}/0.jpg",
            {"data.yaml": ""}
            | make_split_lists("D:\\set\\images\\{}\\0.jpg", "train.txt", "val.txt", "test.txt"),
        ),
        (
            "obj_{}_data/0.jpg",
            {"obj.data": "train = data/x.txt\nvalid = data/y.txt\nnames = data/my.names"}
            | {"my.names": "person"}
            | make_split_lists("data/obj_{}_data/0.jpg", "x.txt", "y.txt", "test.txt"),
        ),
    ],
)
def test_yolo_reader_uses_declared_splits_and_excludes_unlisted_images(tmp_path, pattern, files):
    write_yolo(tmp_path, pattern)
    write_files(
        tmp_path,
        {n: NAMES_YAML + text if n.endswith("yaml") else text for n, text in files.items()},
    )
    expected = {
        tmp_path / pattern.format(directory): split
        for directory, split in SPLIT_BY_DIRECTORY.items()
    }
    for source in (tmp_path, tmp_path / next(iter(files))):
        annotations = read_annotations(source, PERSON_IS_IMPORTANT)
        assert {entry.path: entry.split for entry in annotations.entries} == expected
        assert +annotations.excluded_counts == {"images that no split lists": 1}
        assert len(read_annotations(source, ClassSelection(needs_labels=False)).entries) == 4


def test_declared_splits_are_read_from_bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_BUCKET_PREFIX", "memory://")
    root = UPath(f"memory://bucket/{tmp_path.name}")
    write_yolo(root, "{}/images/0.jpg")
    yaml = NAMES_YAML + "train: ../a/images\nval: ../b/images\ntest: c.txt"
    write_files(root, {"data.yaml": yaml, "c.txt": "./c/images/0.jpg"})
    assert read_splits(root) == {
        f"{directory}/images/0.jpg": split for directory, split in SPLIT_BY_DIRECTORY.items()
    }
    write_files(root, {"a.csv": make_csv_text("train/0.jpg", "test/0.jpg")})
    assert read_splits(root) == {"train/0.jpg": "train", "test/0.jpg": "test"}


def test_yolo_reader_resolves_splits_from_yaml_in_sibling_directory(tmp_path):
    write_yolo(tmp_path, "images/{}/0.jpg")
    yaml = NAMES_YAML + "train: ../images/a\nval: ../images/b\ntest: c.txt"
    write_files(tmp_path, {"config/data.yaml": yaml, "config/c.txt": "../images/c/0.jpg"})
    assert read_splits(tmp_path / "config") == {
        f"images/{directory}/0.jpg": split for directory, split in SPLIT_BY_DIRECTORY.items()
    }


@pytest.mark.parametrize(
    ("yaml", "expected"),
    [
        ("train: images\nval: images\ntest:", ["train", "train"]),
        ("train: images\ntest: images/b", ["train", "test"]),
        ("train: images/a\nval: images/b\ntest: images/b", ["train", "test"]),
        ("train: images/a\nval: images/b\ntest: ../test/images", ["train", "val"]),
    ],
)
def test_yolo_reader_handles_repeated_nested_and_missing_splits(tmp_path, yaml, expected):
    write_yolo(tmp_path, "images/{}/0.jpg", "ab")
    write_files(tmp_path, {"data.yaml": NAMES_YAML + yaml})
    assert (
        list(read_splits(tmp_path).values())
        == list(read_splits(tmp_path / "labels").values())
        == expected
    )


def test_yolo_reader_rejects_missing_split_path_and_conflicting_lists(tmp_path):
    write_yolo(tmp_path, "images/{}/0.jpg", "ab")
    write_files(tmp_path, {"data.yaml": NAMES_YAML + "train: images/a\ntest: images/bb"})
    with pytest.raises(UserError, match=r"data\.yaml puts the test split at .*bb"):
        read_splits(tmp_path)
    write_files(
        tmp_path, {"data.yaml": NAMES_YAML, "train.txt": "images/a/0.jpg", "val.txt": "a/0.jpg"}
    )
    with pytest.raises(UserError, match=r"a/0\.jpg is listed in train and val"):
        read_annotations(tmp_path, PERSON_IS_IMPORTANT).entries[0].to_raw_record()
    write_files(tmp_path, {"val.txt": "0.jpg"})
    with pytest.raises(UserError, match=r"val\.txt: 0\.jpg may be"):
        read_splits(tmp_path)


@pytest.mark.parametrize("train", [{"train": "a.1"}, {"trainval": "a.1\nb"}])
def test_voc_reader_assigns_splits_from_image_sets(tmp_path, train):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    xml = f"<annotation><object><name>person</name>{box}</object></annotation>"
    for name in ("a.1", "b", "c", "d"):
        write_files(tmp_path, {f"JPEGImages/{name}.jpg": "", f"Annotations/{name}.xml": xml})
    image_sets = train | {"val": "b", "test": "c", "person_train": "d 1", "../Layout/train": "c 1"}
    write_files(tmp_path, {f"ImageSets/Main/{name}.txt": text for name, text in image_sets.items()})
    expected = {
        "JPEGImages/a.1.jpg": "train",
        "JPEGImages/b.jpg": "val",
        "JPEGImages/c.jpg": "test",
    }
    assert read_splits(tmp_path) == read_splits(tmp_path / "Annotations") == expected


def make_csv_text(*image_names):
    return HEADER + "".join(f"{image_name},1,2,3,4,1\n" for image_name in image_names)


def make_coco_json(*image_names):
    images = [{"id": n, "file_name": image_name} for n, image_name in enumerate(image_names)]
    boxes = [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4]}]
    categories = [{"id": 1, "name": "person"}]
    return json.dumps({"images": images, "annotations": boxes, "categories": categories})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"a.csv": make_csv_text("x/train/0.jpg", "x/valid/0.jpg", "x/test/y/0.jpg")},
            "train val test",
        ),
        ({"a.csv": make_csv_text("train_images/0.jpg", "test_images/0.jpg")}, "train test"),
        ({"a.csv": make_csv_text("test_photos/0.jpg", "photos/0.jpg")}, "- -"),
        ({"a.csv": HEADER[:-1] + ",split\ntest/0.jpg,1,2,3,4,1,train"}, "train"),
        ({"a.csv": HEADER[:-1] + ",subset\n0.jpg,1,2,3,4,1,val"}, "val"),
        ({"a.csv": HEADER[:-1] + ",set\n0.jpg,1,2,3,4,1,3"}, "-"),
        (
            {"train.csv": make_csv_text("0.jpg"), "val_labels.csv": make_csv_text("train/1.jpg")},
            "train val",
        ),
        ({"test.csv": make_csv_text("0.jpg")}, "test"),
        ({"test_match.csv": make_csv_text("0.jpg")}, "-"),
        (
            {"test/_boxes.csv": make_csv_text("0.jpg"), "train/_boxes.csv": make_csv_text("0.jpg")},
            "test train",
        ),
        ({"a.json": make_coco_json("train/0.jpg", "test/0.jpg")}, "train test"),
        (
            {
                "instances_val_2017.json": make_coco_json("0.jpg"),
                "train.coco.json": make_coco_json("1.jpg"),
            },
            "val train",
        ),
    ],
)
def test_splits_are_inferred_from_columns_and_path_names(tmp_path, files, expected):
    write_files(tmp_path, files)
    assert " ".join(split or "-" for split in read_splits(tmp_path).values()) == expected


def test_csv_reader_infers_no_split_from_dataset_root_name(tmp_path):
    write_files(
        tmp_path, {"test/a.csv": make_csv_text("photos/0.jpg", "1.jpg", "ROOT/home/dev/2.jpg")}
    )
    assert set(read_splits(tmp_path / "test").values()) == {""}
