"""Tests the outputs of `predict` and `Ranking`: CSV files, standard output, crops and plots."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import load_jsonl, make_noise_image, make_tiny_config, write_scenes
from PIL import ExifTags, Image, ImageCms, ImageOps

import point_jax
from data_pipelines.datasets.opening import open_dataset
from point_jax import UserError
from point_jax.predicting.run import predict
from point_jax.rankers import rules

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(autouse=True)
def scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scenes(tmp_path, 6)


def run_predict(*inputs, **options):
    return predict(inputs or ["photos"], **{"model": "max_scale", "boxes": "boxes.csv"} | options)


def read_csv_rows(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_csv_output_escapes_formulas_and_round_trips(scenes):
    names = ["=1+1.jpg", "-2.jpg", "@a.jpg", 'a,"b";=c.jpg', "é.jpg"]
    with open("boxes.csv", "a", encoding="utf-8", newline="") as file:
        for name, scene in zip(names, scenes, strict=False):
            Path(name).write_bytes(scene.image)
            csv.writer(file).writerow([name, 5, 5, 50.125, 90, 0, "=SUM(A1)"])
    for name in (" space.jpg", "line\nbreak.jpg", "back\\slash.jpg", os.fsdecode(b"\xff.jpg")):
        Path(name).write_bytes(scenes[0].image)  # has no boxes
    Path("+broken.jpg").write_text("no image")

    run_predict(".", output="out.csv")
    run_predict(".", output="direct.jsonl")
    run_predict(".", output="again.jsonl", boxes="out.csv")

    rows = read_csv_rows("out.csv")
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert sum(bool(row["error"]) for row in rows) == 1
    expected_lines, actual_lines = (
        load_jsonl(Path(f"{name}.jsonl")) for name in ("direct", "again")
    )
    assert len(expected_lines) == 16
    assert [line.get("people") for line in actual_lines] == [
        line.get("people") for line in expected_lines
    ]
    assert sum(bool(row["rank"]) for row in rows) == sum(
        len(line.get("people", ())) for line in expected_lines
    )


def test_open_dataset_reads_csv_output_in_other_directory(scenes):
    Path("photos/broken.jpg").write_text("no image")
    shutil.copy("photos/0.jpg", "photos/deleted.jpg")
    run_predict(output="elsewhere/out.csv")
    Path("photos/deleted.jpg").unlink()
    run_predict(output="elsewhere/out.csv")
    dataset = open_dataset("elsewhere/out.csv", make_tiny_config().data)
    records = [record for split in dataset.splits.values() for record in split]
    assert len(records) == 6
    for record in records:
        areas = (record.boxes[:, 2:] - record.boxes[:, :2]).prod(axis=1)
        assert np.flatnonzero(record.is_important).tolist() == [areas.argmax()]


def test_csv_output_resumes_and_preserves_manual_edits(monkeypatch):
    original_scores = rules.MaxScale.scores

    def score_or_interrupt(self, record, image):
        if record.name == "photos/4.jpg":
            raise KeyboardInterrupt
        return original_scores(self, record, image)

    with monkeypatch.context() as patch:
        patch.setattr(rules.MaxScale, "scores", score_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_predict(output="out.csv")
    assert run_predict(output="out.csv").resumed_count == 4
    complete_csv = Path("out.csv").read_text()
    assert run_predict("photos/0.jpg", output="out.csv").resumed_count == 1
    assert Path("out.csv").read_text() == complete_csv

    Path("out.csv").write_text(edited := complete_csv.replace(",0,", ",1,", 1))
    with pytest.raises(UserError, match="was edited"):
        run_predict(output="out.csv")
    assert Path("out.csv").read_text() == edited
    with pytest.raises(NotADirectoryError):
        run_predict(output="out.csv", overwrite=True, crops="boxes.csv/crops")
    assert Path("out.csv").read_text() == edited
    assert run_predict(output="out.csv", overwrite=True).ranked_count == 6
    Path("out.csv").unlink()
    assert run_predict(output="out.csv", model="most_center").ranked_count == 6


def test_predict_overwrites_output_and_writes_dash_to_stdout(capsys):
    run_predict(output="out.jsonl", model="most_center")
    assert run_predict("photos/0.jpg", output="out.jsonl", overwrite=True).ranked_count == 1
    for _ in range(2):
        run_predict("photos/0.jpg", output="-")
        assert [json.loads(capsys.readouterr().out)] == load_jsonl(Path("out.jsonl"))
    assert not Path("-").exists()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
def test_crop_applies_orientation_keeps_icc_profile_and_strips_location(suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Copyright] = "© An agency".encode()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAreaInformation: b"secret place"}
    source_path = Path("own/trip", f"a{suffix}")
    source_path.parent.mkdir(parents=True)
    smooth_image = Image.fromarray(make_noise_image(6, 8)).resize(
        (1600, 1200), Image.Resampling.BICUBIC
    )
    metadata = {
        "xmp": b"<x>secret place</x>",
        "comment": b"secret place",
        "icc_profile": SRGB_PROFILE,
    }
    smooth_image.save(source_path, exif=exif.tobytes(), tiffinfo=dict(exif), **metadata)
    assert b"secret" in source_path.read_bytes()
    Path("own.csv").write_text(f"image,x,y,width,height\n{source_path},500,1100,100,300\n")

    assert not run_predict(
        "own", boxes="own.csv", crops="crops", aspect="16:9", output="o.jsonl"
    ).failed_count

    (line,) = load_jsonl(Path("o.jsonl"))
    crop_path = Path("crops/trip", source_path.name)
    crop = Image.open(crop_path)
    expected = ImageOps.exif_transpose(Image.open(source_path)).crop(line["crop"])
    assert crop.size == (1200, 675)
    assert np.abs(np.int16(crop) - np.int16(expected)).mean() < 2
    assert line["crop"][1] < 1100 < 1400 < line["crop"][3]
    assert crop.info["icc_profile"] == SRGB_PROFILE
    assert "© An agency".encode() in crop_path.read_bytes()
    assert crop.getexif().get(ExifTags.Base.Orientation, 1) == 1
    assert b"secret" not in crop_path.read_bytes()


def test_crops_overwrite_only_earlier_crops_of_same_image():
    run_predict(output="out.jsonl")
    assert run_predict(output="out.jsonl", crops="photos/crops").resumed_count == 6
    assert all(len(line["crop"]) == 4 for line in load_jsonl(Path("out.jsonl")))
    modified_ns = Path("photos/crops/0.jpg").stat().st_mtime_ns
    assert run_predict(crops="photos/crops").ranked_count == 6  # the crops are not ranked as inputs
    assert Path("photos/crops/0.jpg").stat().st_mtime_ns == modified_ns

    original = Path(shutil.copy("photos/1.jpg", "photos/crops/1.jpg")).read_bytes()
    summary = run_predict(crops="photos/crops", aspect="9:16", overwrite=True)
    assert (summary.failed_count, "is an original" in summary.first_error) == (1, True)
    assert Path("photos/crops/1.jpg").read_bytes() == original
    assert Image.open("photos/crops/0.jpg").size == (108, 192)

    Path("others").mkdir()
    shutil.copy("photos/3.jpg", "others/0.jpg")
    with open("boxes.csv", "a") as file:
        file.write("others/0.jpg,5,5,50,90,0\n")
    assert "another image" in run_predict("others", crops="photos/crops").first_error
    assert not run_predict("photos/0.jpg", "others", crops="both").failed_count
    assert sorted(map(str, Path("both").rglob("*.jpg"))) == [
        "both/others/0.jpg",
        "both/photos/0.jpg",
    ]


def test_ranking_plots_and_crops_every_image_input_type(scenes):
    run_predict("photos/0.jpg", crops="crops", aspect="9:16", output="out.jsonl")
    (line,) = load_jsonl(Path("out.jsonl"))
    image = Image.open("photos/0.jpg")
    image_inputs = ["photos/0.jpg", scenes[0].image, image, np.asarray(image)]
    for ranking in point_jax.load("max_scale").rank_many(
        (image_input, scenes[0].boxes) for image_input in image_inputs
    ):
        assert list(ranking.crop_box((9, 16))) == line["crop"]
        np.testing.assert_array_equal(ranking.crop("9:16"), image.crop(line["crop"]))
        left, top, _, bottom = ranking.boxes[ranking.order[0]] * 4
        assert ranking.plot().getpixel((left + 1, (top + bottom) / 2)) == (255, 45, 149)
        assert Image.open(io.BytesIO(ranking._repr_jpeg_())).size == (640, 480)
    assert point_jax.load("max_scale").rank(image, []).crop().size == (192, 192)
    for mode in ("RGBA", "P", "I;16", "CMYK"):
        assert point_jax.load("max_scale").rank(image.convert(mode), []).crop().mode == "RGB"
