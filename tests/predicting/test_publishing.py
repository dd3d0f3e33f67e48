"""Tests what a publisher takes from `predict`: sized crops, focal points, overrides and XMP."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import load_jsonl, skip_unless_ci
from PIL import ExifTags, Image, ImageOps

import point_jax
from data_pipelines import images
from point_jax import UserError
from point_jax.predicting.run import predict

FACES = [[200, 200, 120, 150], [1300, 300, 80, 100], [800, 700, 40, 50]]  # x, y, width, height
SIZES = "1200x630,400x400"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    y, x = np.indices((900, 1600))
    image = Image.fromarray(np.stack([x // 7, y // 4, x // 7], axis=-1).astype(np.uint8))
    image.save("photos/a.jpg", quality=95)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("photos/b.jpg", quality=95, exif=exif)
    write_table("boxes.csv", "", {name: [""] * 3 for name in ("a", "b")})


def write_table(file, columns, cells):
    rows = [
        f"photos/{name}.jpg,{','.join(map(str, face))}{cell}"
        for name in cells
        for face, cell in zip(FACES, cells[name], strict=True)
    ]
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("\n".join([f"image,x,y,width,height{columns}", *rows]), "utf-8-sig")


def write_review(**labels):
    cells = {name: [f",{label},1600,900,1" for label in labels[name]] for name in labels}
    write_table("downloads/labels.csv", ",important,image_width,image_height,reviewed", cells)
    return "downloads/labels.csv"


def run_predict(**options):
    defaults = {"model": "max_scale", "boxes": "boxes.csv", "output": "out.jsonl"}
    return predict(["photos"], **defaults | options)


def read_lines():
    return load_jsonl(Path("out.jsonl"))


def get_ranks(line):
    return [person["rank"] for person in line["people"]]


def read_regions(file):
    if not shutil.which("exiftool"):
        skip_unless_ci("exiftool is not installed")
    command = ["exiftool", "-json", "-struct", "-validate", "-ImageRegion", file]
    (tags,) = json.loads(subprocess.check_output(command))
    assert tags["Validate"] == "OK"
    return {region["Name"]: region for region in tags["ImageRegion"]}


@pytest.mark.parametrize("options", [{"size": "160x90,90x90"}, {"size": SIZES, "aspect": "9:16"}])
def test_each_crop_matches_pillow_and_needs_one_decoding(options, monkeypatch):
    opened, open_transposed = [], images.open_transposed
    monkeypatch.setattr(
        images, "open_transposed", lambda *args: opened.append(1) or open_transposed(*args)
    )
    run_predict(crops="crops", **options)
    assert len(opened) == 2
    for line in read_lines():
        assert "crop" not in line
        assert set(line["crops"]) == set(",".join(options.values()).replace(":", "x").split(","))
        for name, box in line["crops"].items():
            expected = ImageOps.exif_transpose(Image.open(line["image"])).crop(box)
            if name != "9x16":
                expected = expected.resize(tuple(map(int, name.split("x"))))
            actual = Image.open(Path("crops", name, Path(line["image"]).name))
            assert actual.size == expected.size
            assert np.abs(np.asarray(actual, float) - np.asarray(expected)).mean() < 1.5


def test_single_size_keeps_flat_paths_and_warns_of_enlargement(capsys):
    run_predict(crops="crops", size="900x900")
    assert "enlarged" not in capsys.readouterr().err
    run_predict(crops="crops", size="1800x1800")
    assert "2 crops are enlarged" in capsys.readouterr().err
    assert Image.open("crops/a.jpg").size == (1800, 1800)
    assert read_lines()[0]["crop"] == [0, 0, 900, 900]


def test_rerun_writes_only_missing_crops_and_preserves_edited_one():
    run_predict(crops="crops", size=SIZES)
    untouched, edited = Path("crops/1200x630/b.jpg"), Path("crops/1200x630/a.jpg")
    modified = untouched.stat().st_mtime_ns
    edited.write_bytes(b"retouched")
    shutil.rmtree("crops/400x400")
    summary = run_predict(crops="crops", size=SIZES)
    assert (summary.resumed_count, summary.failed_count) == (2, 1)
    assert (untouched.stat().st_mtime_ns, edited.read_bytes()) == (modified, b"retouched")
    assert len(list(Path("crops/400x400").iterdir())) == 2


@pytest.mark.parametrize(
    ("mode", "suffix", "expected_mode"),
    [("P", "png", "RGB"), ("1", "png", "L"), ("I;16", "png", "I;16"), ("CMYK", "tif", "CMYK")],
)
def test_resized_crop_supports_image_modes(mode, suffix, expected_mode):
    Image.open("photos/a.jpg").convert("L").convert(mode).save(f"photos/c.{suffix}")
    assert not run_predict(crops="crops", size="100x50").failed_count
    crop = Image.open(f"crops/c.{suffix}")
    assert (crop.size, crop.mode) == ((100, 50), expected_mode)


def test_python_crop_equals_command_and_warns_of_enlargement():
    run_predict(crops="crops", size="300x400", framing="head")
    line = read_lines()[0]
    boxes = [person["box"] for person in line["people"]]
    ranking = point_jax.load("max_scale").rank("photos/a.jpg", boxes)
    assert ranking.to_dict().items() <= line.items()
    assert ranking.focal_point == pytest.approx((260 / 1600, 275 / 900), abs=1e-4)
    assert list(ranking.crop_box(size=(300, 400), framing="head")) == line["crop"]
    assert ranking.crop("3:4", size="300x400", framing="head").size == (300, 400)
    with pytest.warns(UserWarning, match="enlarged 2.00 times"):
        ranking.crop(size=(1800, 1800))
    with pytest.raises(UserError, match="does not have the aspect ratio"):
        ranking.crop("16:9", size="400x400")


def test_override_reaches_lines_crops_and_report_and_is_reversible():
    outputs = {"crops": "crops", "report": "report"}
    run_predict(**outputs)
    original_lines, original_crop = read_lines(), Path("crops/a.jpg").read_bytes()
    summary = run_predict(overrides=write_review(a=[0, 1, 0]), **outputs)
    overridden, other = read_lines()
    assert (summary.resumed_count, summary.failed_count) == (2, 0)
    assert (get_ranks(overridden), overridden["overridden"]) == ([2, 1, 3], True)
    assert [person.get("overridden") for person in overridden["people"]] == [None, True, None]
    assert overridden["focal_point"] == pytest.approx([1340 / 1600, 350 / 900], abs=1e-4)
    assert overridden["crop"] == [700, 0, 1600, 900]
    assert other == original_lines[1]
    assert Path("crops/a.jpg").read_bytes() != original_crop
    assert json.dumps(overridden["people"]) in Path("report/data.js").read_text()
    run_predict(**outputs)
    assert (read_lines(), Path("crops/a.jpg").read_bytes()) == (original_lines, original_crop)


def test_csv_marks_several_or_no_overridden_people():
    overrides = write_review(a=[0, 1, 1], b=[0, 0, 0])
    run_predict(output="out.csv", overrides=overrides, crops="crops", size=SIZES)
    with open("out.csv", encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    assert "".join(row["important"] for row in rows) == "011000"
    assert "".join(row["rank"] for row in rows) == "312123"
    assert {row["overridden"] for row in rows} == {"1"}
    assert int(rows[0]["crop_400x400_left"]) <= 800 < 1380 <= int(rows[0]["crop_400x400_right"])


def test_edited_prediction_table_overrides_only_changed_images(capsys):
    write_table("edited.csv", ",important", {"a": [",1", ",0", ",0"], "b": [",0", ",0", ",1"]})
    run_predict(boxes="edited.csv")
    assert "also pass it as --overrides" in capsys.readouterr().err
    run_predict(boxes="edited.csv", overrides="edited.csv")
    assert [line.get("overridden") for line in read_lines()] == [None, True]


def test_unusable_overrides_are_reported():
    labels = Path(write_review(a=[0, 1, 0]))
    labels.write_text(labels.read_text().replace("1300,300", "600,300"))
    assert "no ranked box matches" in run_predict(overrides=str(labels)).first_error
    assert get_ranks(read_lines()[0]) == [1, 2, 3]
    with pytest.raises(UserError, match="labels none of these images"):
        run_predict(overrides=write_review(renamed=[0, 1, 0]))
    with pytest.raises(UserError, match="no column `important`"):
        run_predict(overrides="boxes.csv")


def test_exiftool_reads_main_person_and_crop_regions():
    run_predict(xmp="sidecars", aspect="1:1,9:16", overrides=write_review(a=[0, 1, 0]))
    regions = read_regions("sidecars/a.jpg.xmp")
    crops = read_lines()[0]["crops"]
    expected_boxes = {"main person 1": [1300, 300, 1380, 400]}
    expected_boxes |= {f"crop {name}": box for name, box in crops.items()}
    assert list(regions) == list(expected_boxes) == ["main person 1", "crop 1x1", "crop 9x16"]
    for name, (left, top, right, bottom) in expected_boxes.items():
        boundary = regions[name]["RegionBoundary"]
        actual = [boundary[f"Rb{key}"] for key in "XYWH"] * np.array([1600, 900] * 2)
        np.testing.assert_allclose(actual, [left, top, right - left, bottom - top], atol=0.01)
        role = "cropping" if "crop" in name else "mainSubjectArea"
        expected_uri = f"http://cv.iptc.org/newscodes/imageregionrole/{role}"
        assert regions[name]["RRole"][0]["Identifier"] == [expected_uri]


def test_sidecars_beside_photos_replace_only_their_own():
    Path("photos/b.jpg.xmp").write_text("a photographer's edits")
    originals = {file: file.read_bytes() for file in Path("photos").iterdir()}
    assert "b.jpg.xmp is an original" in run_predict(xmp="photos").first_error
    assert "cropping" not in Path("photos/a.jpg.xmp").read_text()
    summary = run_predict(xmp="photos", crops="crops", overwrite=True)
    assert (summary.ranked_count, summary.failed_count) == (2, 1)
    assert "cropping" in Path("photos/a.jpg.xmp").read_text()
    assert {file: file.read_bytes() for file in originals} == originals
