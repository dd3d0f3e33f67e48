"""Tests the reader of each annotation format on the layouts that common tools export."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_pixels, make_noise_image, write_scenes
from PIL import Image, ImageColor

from data_pipelines.datasets.opening import ReadOptions, open_dataset
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Entry
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from data_pipelines.images.drawing import GROUND_TRUTH_COLOR

PUBLIC_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
CLASS_OPTIONS = ReadOptions(person_classes=["Player"], important_classes=["star"])
CLASS_NAMES = ["ball", "player", "star"]
HEADER = "image,x,y,width,height,important\n"


def read_csv_records(tmp_path, text):
    (file := tmp_path / "boxes.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [entry.to_record((64, 48)) for entry in read_annotations(file, ClassSelection()).entries]


def list_labeled_boxes(scene):
    """Returns (left, top, width, height, class index) for a ball and for each person."""
    people = [
        (*box[:2], *(box[2:] - box[:2]), 1 + int(is_important))
        for box, is_important in zip(scene.boxes, scene.labels, strict=True)
    ]
    return [(5.0, 5.0, 9.0, 9.0, 0), *people]


def make_coco_content(scenes, file_name):
    """Returns COCO annotations at twice the image size."""
    return {
        "categories": [{"id": n + 3, "name": name} for n, name in enumerate(CLASS_NAMES)],
        "images": [
            {"id": n, "file_name": file_name.format(n), "width": 512, "height": 384} for n in scenes
        ],
        "annotations": [
            {"image_id": float(n), "category_id": kind + 3, "bbox": [2 * v for v in box]}
            for n, scene in scenes.items()
            for *box, kind in list_labeled_boxes(scene)
        ],
    }


def make_voc_xml(scene):
    """Returns VOC annotations at twice the image size, with an outdated `filename` element."""
    objects = "".join(
        f"<object><part><name>hand</name></part><name>{CLASS_NAMES[kind]}</name>"
        f"<bndbox><xmin>{2 * x}</xmin><ymin>{2 * y}</ymin>"
        f"<xmax>{2 * (x + w)}</xmax><ymax>{2 * (y + h)}</ymax></bndbox></object>"
        for x, y, w, h, kind in list_labeled_boxes(scene)
    )
    size = "<size><width>512</width><height>384</height></size>"
    return f"<annotation><filename>old.jpg</filename>{size}{objects}</annotation>"


def make_fiftyone_content(scenes):
    labels = {
        n: [
            {"label": kind, "bounding_box": [x / 256, y / 192, w / 256, h / 192]}
            for x, y, w, h, kind in list_labeled_boxes(scene)
        ]
        for n, scene in scenes.items()
    }
    return {"classes": CLASS_NAMES, "labels": labels}


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())


def assert_same_data(actual, expected, tolerance):
    assert (actual.box_kind, list(actual.splits)) == (expected.box_kind, list(expected.splits))
    for name in actual.splits:
        for actual_record, expected_record in zip(
            actual.splits[name], expected.splits[name], strict=True
        ):
            assert (actual_record.image, actual_record.labels.tolist()) == (
                expected_record.image,
                expected_record.labels.tolist(),
            )
            np.testing.assert_allclose(actual_record.boxes, expected_record.boxes, atol=tolerance)


@pytest.mark.parametrize(
    ("image_pattern", "annotation_pattern", "file_name"),
    [
        ("{split}/{n}.jpg", "{split}/_annotations.coco.json", "{}.jpg"),  # Roboflow
        ("images/{split}/{n}.jpg", "annotations/instances_{split}.json", "{}.jpg"),  # CVAT
        ("{split}/images/{n}.jpg", "{split}/result.json", "C:\\upload\\1/{}.jpg"),  # Label Studio
        ("images/{split}/{n}.JPG", "labels/{split}/{n}.txt", None),  # Ultralytics
        ("{split}/images/{n}.jpg", "{split}/labels/{n}.txt", None),  # Roboflow
        ("obj_{split}_data/{n}.jpg", "obj_{split}_data/{n}.txt", None),  # CVAT
        ("{split}/data/{n}.jpg", "{split}/labels.json", "{}.jpg"),  # FiftyOne's COCO
        ("{split}/data/{n}.jpg", "{split}/labels.json", "fiftyone"),  # FiftyOne's native format
        ("{split}/{n}.jpg", "{split}_labels.json", "{split}/{}.jpg"),
        ("{split}/{n}.jpg", "{split}/{n}.xml", None),  # Roboflow's Pascal VOC, and labelImg
        ("{split}/data/{n}.jpg", "{split}/labels/{n}.xml", None),  # FiftyOne's
        ("JPEGImages/{n}.jpg", "Annotations/{n}.xml", None),  # the original Pascal VOC layout
    ],
)
def test_every_annotation_format_matches_csv(
    tmp_path, image_pattern, annotation_pattern, file_name
):
    scenes, root = write_scenes(tmp_path / "csv", 6, splits=True), tmp_path / "export"
    for first_index, split in enumerate(["Train", "valid", "test"]):
        split_scenes = {n: scenes[n] for n in (first_index, first_index + 3)}
        for n, scene in split_scenes.items():
            write_file(root / image_pattern.format(split=split, n=n), scene.image)
            if annotation_pattern.endswith(".xml"):
                write_file(root / annotation_pattern.format(split=split, n=n), make_voc_xml(scene))
                if image_pattern.startswith("JPEG"):
                    write_file(
                        root / f"ImageSets/Main/{split}.txt", "\n".join(map(str, split_scenes))
                    )
            elif not file_name:
                lines = [
                    f"{kind} {(x + w / 2) / 256} {(y + h / 2) / 192} {w / 256} {h / 192}\r\n"
                    for x, y, w, h, kind in list_labeled_boxes(scene)
                ]
                write_file(root / annotation_pattern.format(split=split, n=n), "".join(lines))
                write_file(root / "data.yaml", f"names: {CLASS_NAMES}")
        if file_name:
            coco = make_coco_content(split_scenes, file_name.replace("{split}", split))
            content = make_fiftyone_content(split_scenes) if file_name == "fiftyone" else coco
            write_file(root / annotation_pattern.format(split=split), json.dumps(content))

    exported = open_dataset(str(root), CLASS_OPTIONS)

    assert_same_data(exported, open_dataset(str(tmp_path / "csv")), 1e-3)
    assert "Left out boxes of the class ball: 6" in exported.format_summary()
    assert (
        (np.asarray(Image.open(exported.samples_file)) == ImageColor.getrgb(GROUND_TRUTH_COLOR))
        .all(-1)
        .any()
    )
    with pytest.raises(UserError, match=r"player \(\d+\), .*star \(6\).*person_classes"):
        open_dataset(str(root))
    with pytest.raises(UserError, match="no class 'stars'"):
        open_dataset(str(root), ReadOptions(["player"], ["stars"]))


def test_yolo_reader_uses_given_yaml_and_exact_split_directory_names(tmp_path):
    for directory in ("first_test_match", "val"):
        write_file(tmp_path / f"set/images/{directory}/test.jpg", b"")
        write_file(
            tmp_path / f"set/labels/{directory}/test.txt",
            "0 .5 .5 .2 .4\n1 .7 .5 .2 .4\n2 .1 .1 .1 .1",
        )
    write_file(tmp_path / "set/data.yaml", f"names: {CLASS_NAMES}")
    write_file(tmp_path / "mine.yaml", "path: set\nnames: [player, star, ball]")
    entries = read_annotations(tmp_path / "mine.yaml", ClassSelection(["player"], ["star"])).entries
    assert [entry.split for entry in entries] == ["", "val"]
    assert [person.important for person in entries[0].people] == [False, True]


def test_coco_reader_handles_cvat_attributes_and_nfd_file_name(tmp_path):
    content = make_coco_content({}, "") | {"images": [{"id": 1, "file_name": "\u00e9.jpg"}]}
    attributes = {"rotation": 90, "important": True, "track_id": 7}
    content["annotations"] = [
        {"image_id": 1, "category_id": 4, "bbox": [10, 20, 30, 10], "attributes": attributes}
    ]
    write_file(tmp_path / "a.json", json.dumps(content))
    write_file(tmp_path / "e\u0301.jpg", b"")
    (entry,) = read_annotations(tmp_path, ClassSelection()).entries
    record = entry.to_record((64, 48))
    np.testing.assert_allclose(record.boxes, [[20, 10, 30, 40]])
    assert (entry.path.exists(), list(record.labels), list(record.ids)) == (True, [True], ["7"])


@pytest.mark.skipif(not PUBLIC_DATA_DIRECTORY.exists(), reason="needs the two public sets")
def test_public_datasets_match_across_formats(monkeypatch):
    monkeypatch.setattr(Entry, "merge_conflicts", lambda _: 0)  # the papers' layout does not merge
    important_classes = ["player-in-possession", "player-jump-shot", "player-layup-dunk"]
    classes = ReadOptions(["player", "player-shot-block", "referee"], important_classes)
    for name, other_path in (("basketball", "Images"), ("crowd", "people.csv")):
        datasets = (
            open_dataset(str(path), classes)
            for path in (PUBLIC_DATA_DIRECTORY / name, PUBLIC_DATA_DIRECTORY / name / other_path)
        )
        assert_same_data(*datasets, 0.11)  # the CSV is rounded to one decimal place


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a b/é.jpg,1.5,2,30,40,1\na b/é.jpg,50,-3,20,9.125,0\n",
        "\ufeffMy people\r\n\r\n Important ;Image;X;Y;Width;Height;Note\r\n"
        'TRUE;a b\\é.jpg;1,5;2;30;40;"a;\nb"\r\n;;;;;;\r\nno;.\\a b\\é.jpg;50;-3;20;9,125',
        "image\tx\ty\twidth\theight\timportant\ra b/é.jpg\t1,5\t2\t30\t40\tyes\r"
        "a b/é.jpg\t50\t-3\t20\t9,125\t\r",
        "image, x, y, width, height, important, Image Width, Image Height\n"
        '"a b/é.jpg", 3, 4, 60, 80, 1.0, 128, 96\na b/é.jpg, 100, -6, 40, 18.25, 0.0,,\n',
    ],
    ids=["clean", "semicolons", "tabs", "another size"],
)
def test_csv_reader_accepts_spreadsheet_dialects(tmp_path, text):
    (record,) = read_csv_records(tmp_path, text)
    assert (record.name, record.labels.tolist()) == ("a b/é.jpg", [True, False])
    assert record.boxes.tolist() == [[1.5, 2, 31.5, 42], [50, 0, 64, 6.125]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a.jpg,1,2,3,4,1\n\na.jpg,1,2,0,4,0", "row 4.*has no area"),
        (HEADER + "a.jpg,9,9,-3,4,1", "row 2.*has no area"),
        (HEADER + "a.jpg,nan,2,3,4,1", "row 2.*not four finite"),
        (HEADER + "a.jpg,1,2,3,NA,1", "row 2.*not four finite"),
        (HEADER + "a.jpg,1,2,3,,1", "row 2.*not four finite"),
        (HEADER + "a.jpg,70,2,3,4,1", "row 2.*outside the 64×48"),
        (HEADER + "a.jpg,0.1,0.2,0.3,0.4,1", "row 2.*fractions"),
        (HEADER + "a.jpg,1,2,3,four,1", "row 2: height is 'four'"),
        (HEADER + "a.jpg,1,2,3,4,maybe", "row 2: important is 'maybe'"),
        (HEADER + "a.jpg,1,5,2,3,4,1", "row 2: it has more cells"),
        (HEADER + 'a.jpg,"1,234",2,3,4,1', "row 2.*decimals or thousands"),
        (HEADER + ",1,2,3,4,1", "row 2: it names no image"),
        (HEADER + "".join(f"a.jpg,1,2,3,{n + 1},1\n" for n in range(1001)), "limit is 1000"),
        ("image,x,y,w,h\n", "lacks width, height"),
        ("image,x,y,width,height\n", "no column `important`"),
        (
            HEADER[:-1] + ",split\na.jpg,1,2,3,4,1,train\na.jpg,1,2,3,4,0,test",
            "a.jpg has two splits",
        ),
        (HEADER[:-1] + ",image_width,image_height\na.jpg,1,2,3,4,1,480,640", "rotation"),
        ((HEADER + "é.jpg,1,2,3,4,1").encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_csv_reader_error_names_file_and_row(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"boxes\.csv.*{message}"):
        read_csv_records(tmp_path, text)


def test_csv_reader_round_trips_random_boxes_in_every_dialect(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(100):
        rects = rng.uniform(2, 20, (rng.integers(1, 9), 4)).round(rng.integers(4))
        delimiter, decimal_mark = [(",", "."), (";", ","), ("\t", ".")][rng.integers(3)]
        rows = [
            delimiter.join(["a", *map(str, rect), "1"]).replace(".", decimal_mark) for rect in rects
        ]
        (record,) = read_csv_records(tmp_path, HEADER.replace(",", delimiter) + "\n".join(rows))
        np.testing.assert_allclose(
            record.boxes, np.hstack([rects[:, :2], rects[:, :2] + rects[:, 2:]])
        )


@pytest.mark.parametrize(
    "name", ["boxes.csv", "a.json", "yolo/0.txt", "yolo/data.yaml", "voc/0.xml", "a.mat"]
)
def test_readers_raise_only_user_error_for_corrupt_files(tmp_path, name, small_dataset):
    (scene,) = write_scenes(tmp_path, 1)
    write_file(tmp_path / "a.json", json.dumps(make_coco_content({0: scene}, "photos/{}.jpg")))
    write_file(tmp_path / "yolo/0.jpg", encode_pixels(make_noise_image(8, 8)))
    write_file(tmp_path / "yolo/0.txt", "1 0.5 0.5 0.1 0.2\n2 0.3 0.3 0.1 0.2 0.9\n")
    write_file(tmp_path / "yolo/data.yaml", "names:\n  0: ball\n  1: player\n  2: star\n")
    write_file(tmp_path / "voc/0.jpg", encode_pixels(make_noise_image(8, 8)))
    write_file(tmp_path / "voc/0.xml", make_voc_xml(scene))
    write_file(tmp_path / "a.mat", (small_dataset / "data/annotations.mat").read_bytes())
    rng, intact, rejection_count = random.Random(0), (tmp_path / name).read_bytes(), 0
    fragments = [
        *(bytes([byte]) for byte in b'",;\n\0\xff-[]{}<>&:.9'),
        b"null",
        b"1e999",
        b"NaN",
        b"[]",
        b"",
    ]
    for _ in range(0 if name == "a.mat" else 400):
        corrupted = intact
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(corrupted) + 1)
            corrupted = (
                corrupted[:offset] + rng.choice(fragments) + corrupted[offset + rng.randrange(5) :]
            )
        rejection_count += is_rejected(tmp_path, name, corrupted)
    rejection_count += sum(
        is_rejected(tmp_path, name, intact[: rng.randrange(len(intact))]) for _ in range(30)
    )
    assert rejection_count
    assert not is_rejected(tmp_path, name, intact)


def is_rejected(directory, name, content):
    write_file(directory / name, content)
    try:
        for entry in read_annotations(
            directory / name.split("/")[0], ClassSelection(["player"], ["star"])
        ).entries:
            assert np.isfinite(entry.to_record((256, 192)).boxes).all()
    except UserError:
        return True
    return False
