"""Tests the MS and NCAA layouts, cache invalidation and the synthetic dataset."""

import functools
import os
import resource

import numpy as np
import pytest
import scipy.io
from command_server import run_command
from helpers import encode_pixels, make_mat_entry, make_noise_image, write_dataset, write_scenes
from PIL import Image
from tensorflow_datasets.core import shuffle as tfds_shuffle

from data_pipelines import images
from data_pipelines.datasets import packs
from data_pipelines.datasets.opening import ReadOptions, find_unused_options, open_dataset
from data_pipelines.datasets.synthetic import SHIRT_COLORS, generate_scene
from data_pipelines.errors import UserError
from data_pipelines.formats.annotations import Entry

RECT = [20.0, 10, 8, 12]


def prepare_dataset(root, *entries, layout="ncaa"):
    return open_dataset(str(write_dataset(root, {"train": entries}, layout)))


@pytest.mark.parametrize(
    ("layout", "kind", "box"), [("ncaa", "body", [20, 10, 28, 22]), ("ms", "face", [16, 4, 24, 16])]
)
def test_mat_reader_infers_layout_from_field_names(tmp_path, layout, kind, box):
    dataset = prepare_dataset(tmp_path, make_mat_entry([RECT], [1], event=8), layout=layout)
    (record,) = dataset.get_split("train")
    assert (dataset.box_kind, record.event, record.boxes.tolist()) == (kind, "8", [box])
    assert record.image == (tmp_path / record.name).read_bytes()


def test_mat_reader_accepts_rects_and_labels_of_any_shape_and_dtype(tmp_path):
    rects = [np.reshape(RECT, (4, 1)), np.reshape(RECT, (1, 1, 4)), np.uint8([200, 10, 100, 12])]
    labels = [np.zeros((1, 1)), np.array([[2]]), np.zeros((0, 0))]
    wide_entry = make_mat_entry(
        rects, labels, encode_pixels(make_noise_image(48, 320)), size=(np.uint16(320), np.uint8(48))
    )
    (record,) = prepare_dataset(tmp_path, wide_entry).get_split("train")
    assert record.boxes.tolist() == [[20, 10, 28, 22], [20, 10, 28, 22], [200, 10, 300, 22]]
    assert record.labels.tolist() == [False, True, False]


def test_mat_reader_drops_empty_boxes_and_clips_to_image(tmp_path, capsys):
    rects = [[], [5, 5, 0, 9], [70, 5, 9, 9], [np.nan] * 4, [-4, 40, 10, 20], RECT]
    split = prepare_dataset(
        tmp_path,
        make_mat_entry(rects, [0, 1, 0, 0, 0, 1]),
        make_mat_entry([RECT], [0]),
        make_mat_entry([], []),
    ).get_split("train")
    assert split[0].boxes.tolist() == [[0, 40, 6, 48], [20, 10, 28, 22]]
    assert split[0].labels.tolist() == [False, True]
    assert ([len(record.boxes) for record in split], split.labelled_indices) == ([2, 1, 0], [0])
    summary = capsys.readouterr().err
    assert "outside their image: 4" in summary
    assert "no important person: 2" in summary


def test_mat_reader_ignores_exif_and_rescales_from_annotated_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated_jpeg = encode_pixels(make_noise_image(48, 64), exif=exif)
    (record,) = prepare_dataset(
        tmp_path, make_mat_entry([RECT], [1], rotated_jpeg, size=(128, 24))
    ).get_split("train")
    assert images.decode_image(record).shape == (48, 64, 3)
    assert record.boxes.tolist() == [[10, 20, 14, 44]]


@pytest.mark.parametrize(("layout", "directory"), [("ncaa", "images"), ("ms", "Images")])
def test_mat_reader_accepts_image_directory_in_either_case(tmp_path, layout, directory):
    digest = prepare_dataset(tmp_path, make_mat_entry([RECT], [1]), layout=layout).digest
    (tmp_path / (directory[0].swapcase() + directory[1:])).rename(tmp_path / directory)
    assert open_dataset(str(tmp_path)).digest == digest


@pytest.mark.parametrize(
    ("size_fields", "box"),
    [
        ({}, [20, 10, 28, 22]),
        ({"width": [], "Height": []}, [20, 10, 28, 22]),
        ({"Height": 96}, [10, 5, 14, 11]),
    ],
)
def test_mat_reader_accepts_missing_annotated_size(tmp_path, size_fields, box):
    write_dataset(tmp_path, {"train": [make_mat_entry([RECT], [1])]})
    struct = {"name": "0001.jpg", "player": {"rect": RECT, "label": 1}, **size_fields}
    scipy.io.savemat(tmp_path / "data/annotations.mat", {"train": struct})
    assert open_dataset(str(tmp_path)).get_split("train")[0].boxes.tolist() == [box]


def test_open_dataset_escapes_non_utf8_file_names(tmp_path):
    directory = tmp_path / os.fsdecode(b"\xe9t\xe9")
    directory.mkdir()
    (directory / os.fsdecode(b"caf\xe9.jpg")).write_bytes(encode_pixels(make_noise_image(48, 64)))
    (directory / os.fsdecode(b"caf\xe9.txt")).write_text("0 .5 .5 .2 .4")
    dataset = open_dataset(str(directory), ReadOptions(important_classes=["0"], group_pattern=".*"))
    ((record,),) = dataset.splits.values()
    assert record.name == record.group == r"caf\udce9.jpg"
    assert rb"\udce9t\udce9, with face boxes" in dataset.format_summary().encode()


@pytest.mark.slow
@pytest.mark.parametrize(
    "max_file_bytes", [20_000, 150_000], ids=["for the records", "for the samples"]
)
def test_prepare_reports_full_cache_and_leaves_no_partial_files(tmp_path, max_file_bytes):
    write_dataset(
        tmp_path,
        {"train": [make_mat_entry([RECT], [1], encode_pixels(make_noise_image(200, 250)))] * 2},
    )
    process = run_command(
        "prepare",
        f"--data={tmp_path}",
        preexec_fn=functools.partial(
            resource.setrlimit, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)
        ),
    )
    assert process.returncode == 1
    assert "set TFDS_DATA_DIR" in process.stderr
    assert "Traceback" not in process.stderr
    dataset = open_dataset(str(tmp_path))
    assert [images.decode_image(record).shape for record in dataset.get_split("train")] == [
        (200, 250, 3)
    ] * 2
    Image.open(dataset.samples_file).load()


def test_unused_dataset_options_are_detected_and_accepted(tmp_path):
    def get_unused_options(path, **options):
        return set(find_unused_options(str(path), ReadOptions(**options)))

    classes = {"person_classes", "important_classes"}
    always_unused = classes | {"group_pattern", "split_seed"}
    mat_directory = write_dataset(tmp_path / "ms", {"train": [make_mat_entry([RECT], [1])]}, "ms")
    assert (
        get_unused_options("scenes", box_kind="body")
        == get_unused_options(mat_directory, box_kind="face")
        == always_unused
    )
    assert (
        get_unused_options("scenes", box_kind="face")
        == get_unused_options(mat_directory, box_kind="body")
        == always_unused | {"box_kind"}
    )
    write_scenes(tmp_path / "made", 3)
    write_scenes(tmp_path / "given", 3, splits=True)
    assert get_unused_options(tmp_path / "made", box_kind="face") == classes
    assert get_unused_options(tmp_path / "given") == classes | {"split_seed"}
    (file := tmp_path / "a.csv").write_text(
        "image,x,y,width,height,important,class,group,split\na.jpg,1,2,3,4,1,person,g,train"
    )
    assert get_unused_options(file) == {"group_pattern"}

    stored_options = ReadOptions(["player"], ["star"], split_seed=3)
    declared_path = str(tmp_path / "given")
    assert open_dataset(declared_path, stored_options).digest == open_dataset(declared_path).digest


def test_mat_dataset_decodes_truncated_jpeg(tmp_path):
    complete_jpeg = encode_pixels(make_noise_image(48, 64))
    split = prepare_dataset(
        tmp_path,
        *(make_mat_entry([RECT], [1], jpeg) for jpeg in (complete_jpeg, complete_jpeg[:-400])),
    ).get_split("train")
    complete_pixels, truncated_pixels = map(images.decode_image, split)
    np.testing.assert_array_equal(truncated_pixels[:16], complete_pixels[:16])
    assert (truncated_pixels[-8:] != complete_pixels[-8:]).any()


@pytest.mark.parametrize(
    "text",
    [
        "split,image,clip\ntrain,0001.jpg,a\ntrain,0002.jpg,é\n",
        "\ufeffMy clips\r\nClip; Split ;Image\r\na;train;0001.jpg\r\n;;\r\n\r\né;train;0002.jpg",
    ],
)
def test_mat_reader_assigns_groups_from_clips_csv(tmp_path, text):
    (tmp_path / "clips.csv").write_bytes(text.encode())
    dataset = prepare_dataset(tmp_path, make_mat_entry([RECT], [1]), make_mat_entry([RECT], [1]))
    assert [record.group for record in dataset.get_split("train")] == ["a", "é"]


@pytest.mark.parametrize("count", [6, 7])
def test_large_dataset_is_written_in_packs_without_tensorflow(tmp_path, monkeypatch, count):
    # Above this, TFDS imports TensorFlow.
    monkeypatch.setattr(tfds_shuffle, "MAX_MEM_BUFFER_SIZE", 1)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(packs, "_PACK_BYTES", 3 * len(encode_pixels(make_noise_image(48, 64))))
    dataset = prepare_dataset(
        tmp_path, *(make_mat_entry([[n, 9, 9, 9]], [1]) for n in range(count))
    )
    assert [record.boxes[0, 0] for record in dataset.get_split("train")] == list(range(count))
    assert len(list(tmp_path.glob("cache/point_packs/*"))) == -(-count // 3)


def test_dataset_summary_reports_duplicate_boxes(tmp_path):
    dataset = prepare_dataset(tmp_path, make_mat_entry([RECT, RECT, [1, 1, 9, 9]], [1, 0, 0]))
    assert "count as two people: 1" in dataset.format_summary()


def test_open_dataset_reuses_cache_until_source_changes(tmp_path, capsys):
    def reopen_dataset():
        capsys.readouterr()
        (record,) = open_dataset(str(tmp_path)).get_split("train")
        return record, "Prepared" in capsys.readouterr().err

    first = prepare_dataset(tmp_path, make_mat_entry([RECT, RECT], [1, 0]))
    assert not reopen_dataset()[1]

    annotations = tmp_path / "data" / "annotations.mat"
    original_stat = annotations.stat()
    write_dataset(tmp_path, {"train": [make_mat_entry([RECT, RECT], [0, 1])]})
    os.utime(annotations, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    record, was_prepared = reopen_dataset()
    assert (record.labels.tolist(), was_prepared) == ([False, True], True)
    assert open_dataset(str(tmp_path)).digest != first.digest

    other = encode_pixels(make_noise_image(48, 64, seed=1))
    (tmp_path / "Images/train/0001.jpg").write_bytes(other)
    assert reopen_dataset()[0].image == other

    (tmp_path / "clips.csv").write_text("split,image,clip\ntrain,0001.jpg,final\n")
    assert reopen_dataset()[0].group == "final"


def test_open_dataset_restarts_interrupted_preparation(tmp_path, monkeypatch):
    original_method = Entry.to_record

    def raise_interrupt(self, *arguments, **options):
        if self.path.name == "0003.jpg":
            raise KeyboardInterrupt
        return original_method(self, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Entry, "to_record", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepare_dataset(tmp_path, *[make_mat_entry([RECT], [1])] * 4)
    assert len(open_dataset(str(tmp_path)).get_split("train")) == 4


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("data/annotations.mat", None, r"(?s)github\.com.*annotations\.mat.*--config\.data\.path"),
        ("data/annotations.mat", b"<html>", r"annotations\.mat cannot be read"),
        ("Images/train/0001.jpg", None, r"0001\.jpg is annotated but does not exist"),
        ("Images/train/0001.jpg", b"<html>", r"^Images/train/0001\.jpg is not an image"),
        ("clips.csv", b'split,image,clip,x\ntrain,0001.jpg,a,"b\nval,1.jpg,c,d"', "row 2: a quote"),
        ("clips.csv", b"a,b\n", r"clips\.csv needs a header"),
        ("clips.csv", b"split,image,clip\n", r"no clip for train, 0001\.jpg"),
    ],
)
def test_open_dataset_error_names_invalid_file(tmp_path, file, content, message):
    write_dataset(tmp_path, {"train": [make_mat_entry([RECT], [1])]})
    if content is None:
        (tmp_path / file).unlink()
    else:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("invalid_entry", "message"),
    [
        (make_mat_entry([[1, 2, 3]], [1]), "4 numbers"),
        (make_mat_entry([RECT], [1], size=(0, 48)), "width and height"),
        (make_mat_entry([RECT] * 1001, [1] * 1001), "limit is 1000"),
    ],
)
def test_open_dataset_error_names_invalid_entry(tmp_path, invalid_entry, message):
    with pytest.raises(UserError, match=rf"train\(2\).*{message}"):
        prepare_dataset(tmp_path, make_mat_entry([RECT], [1]), invalid_entry)


def test_synthetic_label_depends_only_on_shirt_color_uniqueness():
    colors, areas, labels = [], [], []
    for scene in (generate_scene("train", index) for index in range(600)):
        left, top, right, bottom = scene.boxes.T
        chest_pixels = images.decode_image(scene)[
            (0.55 * top + 0.45 * bottom).astype(int), ((left + right) // 2).astype(int)
        ]
        shirts = np.abs(chest_pixels[:, None] - np.array(SHIRT_COLORS)).sum(axis=2).argmin(axis=1)
        np.testing.assert_array_equal(np.bincount(shirts)[shirts] == 1, scene.labels)
        colors.extend(shirts)
        areas.extend((right - left) * (bottom - top))
        labels.extend(scene.labels)
    for cue in (*np.eye(len(SHIRT_COLORS))[colors].T, areas):
        assert abs(np.corrcoef(cue, labels)[0, 1]) < 0.06
