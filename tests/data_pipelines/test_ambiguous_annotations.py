"""Tests that ambiguous annotations are either parsed correctly or rejected."""

import json
import math

import numpy as np
import pytest
from helpers import encode_pixels, make_noise_image
from PIL import Image

from data_pipelines.errors import PhotoError, UserError
from data_pipelines.formats.box_kinds import detect_box_kind, guess_box_kind
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from data_pipelines.utils import paths

UNLABELED = ClassSelection(needs_labels=False)
FORMATS = ["csv", "coco", "yolo", "voc"]
HEADER = "image,x,y,width,height,note\n"


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def write_annotations(root, file_format, boxes, size=(400, 300), name="a.jpg", **extra_fields):
    """Writes annotations for one image. `boxes` holds (class, left, top) of 40×60 boxes."""
    names = ["person", "car", "star"]
    width, height = size
    if file_format == "csv":
        rows = [f"{name},{x},{y},40,60,{kind},{width},{height}\n" for kind, x, y in boxes]
        files = {"a.csv": "image,x,y,width,height,class,image_width,image_height\n" + "".join(rows)}
    elif file_format == "coco":
        content = {
            "images": [{"id": 0, "file_name": name, "width": width, "height": height}],
            "categories": [{"id": kind, "name": kind} for kind in names],
            "annotations": [
                {"id": n, "image_id": 0, "category_id": kind, "bbox": [x, y, 40, 60]}
                for n, (kind, x, y) in enumerate(boxes)
            ],
        }
        files = {"a.json": json.dumps(content | extra_fields)}
    elif file_format == "yolo":
        lines = [
            f"{names.index(kind)} {(x + 20) / width} {(y + 30) / height} {40 / width} {60 / height}"
            for kind, x, y in boxes
        ]
        files = {name[:-3] + "txt": "\n".join(lines), "classes.txt": "\n".join(names)}
    else:
        objects = "".join(
            f"<object><name>{kind}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + 40}</xmax><ymax>{y + 60}</ymax></bndbox></object>"
            for kind, x, y in boxes
        )
        size_xml = f"<size><width>{width}</width><height>{height}</height></size>"
        files = {name[:-3] + "xml": f"<annotation>{size_xml}{objects}</annotation>"}
    return write_files(root, files | ({"a.jpg": ""} if name == "a.jpg" else {}))


def read_single_record(root, classes=UNLABELED, size=(400, 300)):
    (entry,) = read_annotations(root, classes).entries
    return entry.to_record(size)


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (HEADER + 'a.jpg,1,2,3,4,"tall one\nb.jpg,1,2,3,4,x\n', 2),
        (HEADER + 'a.jpg,1,2,3,4,"tall one\nb.jpg,1,2,3,4,"short one\nc.jpg,1,2,3,4,x', 2),
        (HEADER + 'a.jpg,1,2,3,4,"tall one\nb.jpg,1,2,3,4,6 feet 2"\nc.jpg,1,2,3,4,x', 2),
        (HEADER + 'a,1,2,3,4,x\na,1,2,3,5,"tall\nb,1,2,3,4,one"', 3),
        (HEADER + 'a.jpg,1,2,3,4,"tall\nb.jpg,,,,,nobody"', 2),
        (HEADER + 'a.jpg,1,2,3,4,"tall\n' + "b.jpg,1,2,3,4,x\n" * 10_000, 2),
        ('image,x,y,width,height,"note\na.jpg,1,2,3,4,x\n', 1),
        ('note;image;x;y;width;height\n"tall;a.jpg;1;2;3;4\none";b.jpg;1;2;3;4\n', 2),
        ('image,note,x,y,width,height\na.jpg,"tall,1,2,3,4', 2),
    ],
    ids=range(9),
)
def test_csv_reader_rejects_unclosed_quote(tmp_path, text, row):
    with pytest.raises(UserError, match=rf"a\.csv, row {row}: a quote"):
        read_annotations(write_files(tmp_path, {"a.csv": text}), UNLABELED)


def test_csv_reader_accepts_multiline_and_quoted_cells(tmp_path):
    notes = ['"tall,\n""very"" tall, in red, left, 2, 3\n"', '"see\nb.jpg"', '"Big" Joe', "6'2\""]
    rows = "".join(f"a.jpg,{n},2,3,4,{note}\n" for n, note in enumerate(notes))
    assert read_single_record(write_files(tmp_path, {"a.csv": HEADER + rows})).boxes[
        :, 0
    ].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("file_format", FORMATS)
def test_reader_requires_person_classes_for_non_person_labels(tmp_path, file_format):
    for boxes in ([("car", 0, 0)], [("car", 0, 0), ("person", 100, 0)]):
        with pytest.raises(UserError, match=r"car \(1\).*person_classes"):
            read_single_record(write_annotations(tmp_path, file_format, boxes))
    people = read_single_record(tmp_path, ClassSelection(["person"], needs_labels=False))
    np.testing.assert_allclose(people.boxes, [[100, 0, 140, 60]])
    assert (
        len(read_single_record(write_annotations(tmp_path, file_format, [("person", 0, 0)])).boxes)
        == 1
    )


@pytest.mark.parametrize("column", ["Label", "category", "class_name"])
def test_csv_reader_accepts_class_column_aliases(tmp_path, column):
    rows = f"image,x,y,width,height,class_id,{column}\na.jpg,1,2,3,4,0,player\na.jpg,5,2,3,4,1,"
    assert len(read_single_record(write_files(tmp_path, {"a.csv": rows + "referee"})).boxes) == 2
    typo_root = write_files(tmp_path, {"a.csv": rows + "Player."})
    assert (
        len(read_single_record(typo_root, ClassSelection(["player"], needs_labels=False)).boxes)
        == 2
    )
    with pytest.raises(UserError, match=rf"ball \(1\).*`{column.lower()}`"):
        read_single_record(write_files(tmp_path, {"a.csv": rows + "ball"}))


@pytest.mark.parametrize("file_format", FORMATS)
def test_reader_merges_duplicate_boxes(tmp_path, file_format):
    boxes = [("person", 0, 0), ("person", 99, 0), ("star", 0, 0), ("person", 99, 0)]
    record = read_single_record(
        write_annotations(tmp_path, file_format, boxes), ClassSelection(["person"], ["star"])
    )
    assert (record.boxes[:, 0].round().tolist(), record.labels.tolist()) == ([0, 99], [True, False])


@pytest.mark.parametrize("file_format", ["csv", "coco", "voc"])
def test_entry_rescales_boxes_for_resized_image_and_rejects_cropped(tmp_path, file_format):
    write_annotations(tmp_path, file_format, [("person", 100, 100)])
    scaled = read_single_record(tmp_path, size=(67, 50))
    np.testing.assert_allclose(scaled.boxes, np.array([[100, 100, 140, 160]]) / 6, atol=0.2)
    for size in ((200, 300), (400, 290)):
        with pytest.raises(PhotoError, match=r"400×300.*cropped"):
            read_single_record(tmp_path, size=size)


@pytest.mark.parametrize(
    ("tool", "orientation", "corner", "is_accepted"),
    [
        ("Label Studio", 6, (10, 20), True),
        ("Label Studio", 8, (10, 330), True),
        ("another", 6, (10, 330), True),  # the box fits only the EXIF-transposed image
        ("another", 6, (10, 20), False),
        ("Label Studio", 6, (350, 20), False),
        ("Label Studio", 1, (10, 20), False),  # the pixels were rotated after annotation
    ],
)
def test_coco_reader_resolves_size_annotated_before_exif_rotation(
    tmp_path, tool, orientation, corner, is_accepted
):
    write_annotations(tmp_path, "coco", [("person", *corner)], info={"contributor": tool})
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = make_noise_image(400, 300) if orientation == 1 else make_noise_image(300, 400)
    (tmp_path / "a.jpg").write_bytes(encode_pixels(pixels, exif=exif))
    if is_accepted:
        box = [*corner, corner[0] + 40, corner[1] + 60]
        assert read_single_record(tmp_path, size=(300, 400)).boxes.tolist() == [box]
    else:
        with pytest.raises(PhotoError, match="rotation"):
            read_single_record(tmp_path, size=(300, 400))


@pytest.mark.parametrize(
    ("last_columns", "ids", "confidences"),
    [
        ([["0", "1"], ["1"]], ["0", "1"], [math.nan] * 2),
        ([["0", "1"], ["7"]], ["0", "1"], [math.nan] * 2),
        ([["0", "1"], ["0.5"]], [None] * 2, [0, 1]),
        ([["1", "1"], ["1"]], [None] * 2, [1, 1]),
        ([["1.00"], ["1.00"]], [None], [1]),
        ([["1"], ["0.5 3"]], [None], [1]),
        ([["90"], ["87.5"]], [None], [90]),
    ],
)
def test_yolo_reader_distinguishes_track_ids_from_confidences(
    tmp_path, last_columns, ids, confidences
):
    for stem, file_columns in zip("ab", last_columns, strict=True):
        lines = [
            f"0 .{n + 3} .5 .2 .4 {last_column}\n" for n, last_column in enumerate(file_columns)
        ]
        write_files(tmp_path, {f"{stem}.jpg": "", f"{stem}.txt": "".join(lines)})
    (entry,) = read_annotations(tmp_path, UNLABELED, {tmp_path / "a.jpg": "a.jpg"}).entries
    assert entry.to_raw_record().ids == ids
    np.testing.assert_array_equal(entry.to_raw_record().confidence, confidences)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    ("annotated", "stored"),
    [
        ("%C3%A9t%C3%A9.jpg", "été.jpg"),
        ("a%20b.jpg", "a b.jpg"),
        ("a b.jpg", "a%20b.jpg"),
        ("e\u0301.jpg", "\u00e9.jpg"),
    ],
)
def test_reader_matches_percent_encoded_and_decomposed_file_names(
    tmp_path, file_format, annotated, stored
):
    write_files(
        write_annotations(tmp_path, file_format, [("person", 0, 0)], name=annotated), {stored: ""}
    )
    record = read_single_record(tmp_path)
    assert (record.image, len(record.boxes)) == (tmp_path / stored, 1)


@pytest.mark.parametrize("file_format", ["yolo", "voc"])
def test_reader_reports_label_file_without_image(tmp_path, file_format):
    for name in ("a.jpg", "b.jpg", "lost.jpg"):
        write_annotations(tmp_path / "labels", file_format, [("person", 0, 0)], name=name)
    (tmp_path / "labels/a.jpg").unlink()
    write_annotations(tmp_path / "labels_old", file_format, [("person", 0, 0)], name="b.jpg")
    write_files(tmp_path, {"images/a.png": "", "images/b.png": ""})
    for image_names in (None, {tmp_path / "images/a.png": "a.png"}):
        *matched, orphan = read_annotations(tmp_path, UNLABELED, image_names).entries
        assert [len(entry.to_raw_record().boxes) for entry in matched] == [1] * (
            1 if image_names else 2
        )
        with pytest.raises(PhotoError, match=r"lost\.... has boxes, but .*images has no image"):
            orphan.to_raw_record()


def test_voc_reader_falls_back_to_filename_element(tmp_path):
    file = write_annotations(tmp_path, "voc", [("person", 0, 0)], name="7.jpg") / "7.xml"
    file.write_text(file.read_text().replace("<size>", "<filename>C:\\x\\b.png</filename><size>"))
    assert read_single_record(write_files(tmp_path, {"b.png": ""})).name == "b.png"


def test_voc_reader_rejects_xml_entities(tmp_path):
    file = write_annotations(tmp_path, "voc", [("&who;", 0, 0)]) / "a.xml"
    file.write_text('<!DOCTYPE annotation [<!ENTITY who "person">]>' + file.read_text())
    with pytest.raises(PhotoError, match="DOCTYPE"):
        read_single_record(tmp_path)


def test_directory_walk_skips_system_files_and_reports_permission_errors(tmp_path, monkeypatch):
    directories = (
        "#recycle",
        "@Recycle",
        "System Volume Information",
        "closed",
        "lost+found",
        "open",
    )
    write_files(tmp_path, {f"{directory}/a.jpg": "" for directory in directories})
    iterdir = type(tmp_path).iterdir

    def iterdir_or_raise(directory):
        if directory.name in ("closed", "lost+found"):
            raise PermissionError(13, "Permission denied")
        return iterdir(directory)

    monkeypatch.setattr(type(tmp_path), "iterdir", iterdir_or_raise)
    failed = []
    files = list(paths.walk_files(tmp_path, lambda directory, _: failed.append(directory)))
    assert (files, failed) == ([tmp_path / "open/a.jpg"], [tmp_path / "closed"])
    with pytest.raises(UserError, match=r"closed cannot be read \(Permission denied"):
        read_annotations(write_annotations(tmp_path, "yolo", [("person", 0, 0)]), UNLABELED)
    assert (
        len(read_single_record(write_annotations(tmp_path, "csv", [("person", 0, 0)])).boxes) == 1
    )


@pytest.mark.parametrize(
    ("median", "sigma", "kind"), [(1.25, 0.17, "face"), (1.25, 0.45, "body"), (3, 0.2, "body")]
)
def test_box_kind_inference_distinguishes_faces_from_bodies(median, sigma, kind):
    rng = np.random.default_rng(0)

    def sample_box_sizes(count):
        return [(1, ratio) for ratio in rng.lognormal(np.log(median), sigma, count)]

    assert guess_box_kind(sample_box_sizes(200)) == detect_box_kind(sample_box_sizes(200)) == kind
    small_sample_kinds = [
        detect_box_kind(sample_box_sizes(count)) for count in range(12) for _ in range(20)
    ]
    assert sum(inferred_kind not in (kind, None) for inferred_kind in small_sample_kinds) <= 1
