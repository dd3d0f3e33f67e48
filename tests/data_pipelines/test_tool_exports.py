"""Tests annotation files exported by trackers and labeling tools."""

import json
from pathlib import Path

import pytest
from helpers import encode_pixels, make_noise_image

from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import CONFLICTING_BOXES, CROWD_BOXES
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations

UNLABELED = ClassSelection(needs_labels=False)
VIDEO = {Path("a.mp4"): "a.mp4"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("set/data/a.jpg", encode_pixels(make_noise_image(50, 100)))


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def list_boxes(annotations):
    return [entry.to_record((100, 50)).boxes.round(3).tolist() for entry in annotations.entries]


def list_ids(annotations):
    return [person.id for entry in annotations.entries for person in entry.people]


def test_mot_reader_keeps_only_person_classes_of_ground_truth():
    rows = [f"1,{name},9,9,9,{name},1,{name},1" for name in (1, 3, 7, 13)]
    file = write_file("gt.txt", "\n".join(rows))
    assert list_ids(read_annotations(file, UNLABELED, VIDEO)) == ["1", "7"]
    assert list_ids(read_annotations(file, ClassSelection(["3"], needs_labels=False), VIDEO)) == [
        "3"
    ]


def test_mot_reader_selects_cvat_classes_by_name():
    file = write_file("gt/gt.txt", "1,5,9,9,9,9,1,1,1\n1,6,20,9,9,9,1,2,1")
    write_file("gt/labels.txt", "ball\nplayer")
    with pytest.raises(UserError, match=r"ball \(1\), player \(1\).*--person_classes"):
        read_annotations(file, UNLABELED, VIDEO)
    assert list_ids(
        read_annotations(file, ClassSelection(["player"], needs_labels=False), VIDEO)
    ) == ["6"]


def test_mot_reader_requires_person_classes_for_multiclass_tracks():
    file = write_file("tracks.txt", "1,5,9,9,9,9,0.9,0,-1\n1,6,20,9,9,9,0.8,32,-1")
    with pytest.raises(UserError, match="--person_classes"):
        read_annotations(file, UNLABELED, VIDEO)
    assert list_ids(read_annotations(file, ClassSelection(["0"], needs_labels=False), VIDEO)) == [
        "5"
    ]


def write_fiftyone(key="a", **crowd_fields):
    person = {"label": "person", "bounding_box": [0.1, 0.2, 0.3, 0.4]}
    crowd = [{"label": "person", "bounding_box": [0, 0, 1, 1], **crowd_fields}] * bool(crowd_fields)
    return write_file("set/labels.json", json.dumps({"labels": {key: [person, *crowd]}}))


def write_voc(extra):
    box = "<bndbox><xmin>10</xmin><ymin>10</ymin><xmax>{}</xmax><ymax>30</ymax></bndbox>"
    objects = [box.format(40), box.format(90) + extra]
    body = "".join(f"<object><name>person</name>{object_xml}</object>" for object_xml in objects)
    return write_file("set/labels/a.xml", f"<annotation>{body}</annotation>").parents[1]


@pytest.mark.parametrize(
    "write_annotations",
    [
        lambda: write_fiftyone(attributes={"iscrowd": 1.0}),
        lambda: write_fiftyone(iscrowd=True),
        lambda: write_voc("<iscrowd>1</iscrowd>"),
        lambda: write_file(
            "set/b.csv", "image,x,y,width,height,iscrowd\na.jpg,10,10,30,20,0\na.jpg,0,0,90,40,1"
        ),
    ],
)
def test_readers_exclude_crowd_boxes(write_annotations):
    annotations = read_annotations(write_annotations(), UNLABELED)
    assert list_boxes(annotations) == [[[10, 10, 40, 30]]]
    assert annotations.excluded_counts[CROWD_BOXES] == 1


@pytest.mark.parametrize("key", ["{cwd}/set/data/a.jpg", "/old/set/data/a.jpg", "C:\\x\\a.jpg"])
def test_fiftyone_reader_resolves_absolute_image_paths(key):
    annotations = read_annotations(write_fiftyone(key.format(cwd=Path.cwd())), UNLABELED)
    assert [(entry.name, entry.path.is_file()) for entry in annotations.entries] == [
        ("data/a.jpg", True)
    ]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_fiftyone_reader_finds_images_outside_export_directory(has_manifest):
    image = Path("set/data").rename("originals").absolute() / "a.jpg"
    if has_manifest:
        write_file("set/data.json", json.dumps({"a": str(image)}))
    file = write_fiftyone("a" if has_manifest else str(image))
    assert read_annotations(file.parent, UNLABELED).entries[0].path == image


@pytest.mark.parametrize("name", ["data.yaml", "people.yaml"])
def test_yolo_reader_numbers_classes_when_yaml_has_only_count(name):
    write_file(f"set/{name}", "train: data\nnc: 2\n")
    write_file("set/data/a.txt", "0 0.25 0.4 0.3 0.4\n1 0.7 0.4 0.2 0.4")
    (entry,) = read_annotations(Path("set"), ClassSelection(["0"], ["1"])).entries
    assert (entry.split, [person.important for person in entry.people]) == ("train", [False, True])


def test_csv_reader_accepts_supervision_video_output():
    header = "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_index"
    rows = ["10.0,10.0,40.0,30.0,0,0.9,4,person,3", "50,9,60,19,32,0.5,5,sports ball,3"]
    file = write_file("sink.csv", "\r\n".join([header, *rows]))
    annotations = read_annotations(file, ClassSelection(["person"], needs_labels=False), VIDEO)
    assert list_boxes(annotations) == [[[10, 10, 40, 30]]]
    assert (annotations.entries[0].frame, list_ids(annotations)) == (3, ["4"])


def test_csv_reader_prefers_corner_columns_to_width_and_height():
    text = "filename,width,height,class,xmin,ymin,xmax,ymax\ndata/a.jpg,100,50,person,10,10,40,30"
    annotations = read_annotations(write_file("set/b.csv", text), UNLABELED)
    assert list_boxes(annotations) == [[[10, 10, 40, 30]]]


def test_reader_merges_conflicting_boxes_into_important_person():
    rows = ["10,10,30,20,0", "10.5,10,30,20,1", "20,10,30,20,0"]
    text = "\n".join(["image,x,y,width,height,important", *(f"a.jpg,{row}" for row in rows)])
    annotations = read_annotations(write_file("b.csv", text), ClassSelection())
    assert list_boxes(annotations) == [[[10.5, 10, 40.5, 30], [20, 10, 50, 30]]]
    assert [person.important for person in annotations.entries[0].people] == [True, False]
    assert annotations.excluded_counts[CONFLICTING_BOXES] == 1


def test_mot_reader_rejects_thousands_separator():
    file = write_file("gt.txt", "1,1,900,9,9,9,1\n2,1,1,200,9,9,9,1")
    with pytest.raises(UserError, match="line 2: it has 8 values, and the first line has 7"):
        read_annotations(file, UNLABELED, VIDEO)


@pytest.mark.parametrize("label", [1, 1.0, "1", "person"])
def test_fiftyone_reader_accepts_label_names_and_indices(label):
    labels = {"a": [{"label": label, "bounding_box": [0.1, 0.2, 0.3, 0.4]}]}
    file = write_file(
        "set/labels.json", json.dumps({"classes": ["cat", "person"], "labels": labels})
    )
    annotations = read_annotations(file, ClassSelection(["person"], needs_labels=False))
    assert list_boxes(annotations) == [[[10, 10, 40, 30]]]
