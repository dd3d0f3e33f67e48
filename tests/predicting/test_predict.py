"""Tests `predict`: output lines, error handling, resuming, sharding and the report."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from command_server import run_command
from helpers import load_jsonl, write_scenes
from PIL import Image

import point_jax
from data_pipelines.utils import files
from point_jax import UserError
from point_jax.predicting.run import predict
from point_jax.rankers import rules
from point_jax.scoring.evaluator import evaluate
from point_jax.store.model import read_model, write_model


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scenes(tmp_path, 6, splits=True)


def run_predict(*inputs, **options):
    defaults = {"model": "max_scale", "output": "out.jsonl", "boxes": "boxes.csv"}
    return predict(inputs or ["photos"], **defaults | options)


def read_lines_by_image(file="out.jsonl"):
    lines = load_jsonl(Path(file))
    assert len({line["image"] for line in lines}) == len(lines)
    return {line["image"]: line for line in lines}


@pytest.mark.slow
def test_predict_writes_one_line_per_image_and_continues_after_errors(scenes, finished_run):
    Path("photos/1.jpg").write_bytes(scenes[1].image[:2000])
    Path("photos/2.jpg").unlink()
    for name in ("nobody é.PNG", "._0.jpg", "Thumbs.db"):
        Path("photos", name).write_bytes(scenes[0].image)
    with open("boxes.csv", "a") as file:
        file.write("photos/3.jpg,900,5,10,10,0\n")

    flags = [f"--model={finished_run}", "--boxes=boxes.csv", "--output=out.jsonl", "photos"]
    process = run_command("predict", *flags)

    assert process.returncode == 1
    assert "Ranked 4 images, 1 of them with nobody in them; 3 failed" in process.stderr
    assert "Traceback" not in process.stderr
    lines = read_lines_by_image()
    assert len(lines) == 7
    assert lines["photos/nobody é.PNG"]["people"] == []
    for index, cause in {1: "truncated", 2: "does not exist", 3: "boxes.csv, row"}.items():
        assert cause in lines[f"photos/{index}.jpg"]["error"]
    ranking = point_jax.load(finished_run).rank(scenes[4].image, scenes[4].boxes)
    line = lines["photos/4.jpg"]
    assert (line["width"], line["height"]) == (256, 192)
    assert [person["box"] for person in line["people"]] == scenes[4].boxes.tolist()
    assert [person["id"] for person in line["people"]][:2] == ["000", "001"]
    assert [person["rank"] for person in line["people"]] == ranking.ranks.tolist()
    np.testing.assert_allclose(
        [person["score"] for person in line["people"]], ranking.scores, atol=1e-5
    )
    assert line["people"][0].keys() == {"box", "id", "score", "rank"}


def test_evaluate_reads_predict_output(scenes):
    Path("photos/photos").mkdir()  # makes one image's path a suffix of another's
    Path("photos/0.jpg").rename("photos/photos/2.jpg")
    Path("boxes.csv").write_text(
        Path("boxes.csv").read_text().replace("photos/0", "photos/photos/2")
    )
    with contextlib.chdir("photos"):
        run_predict(".", output="../out.jsonl", boxes="../boxes.csv")
    from_file = evaluate("boxes.csv", predictions="out.jsonl")
    assert from_file["mAP"] == evaluate("boxes.csv", model="max_scale")["mAP"]


def test_predict_resumes_from_output_truncated_at_any_byte(scenes):
    run_predict()
    complete_output = Path("out.jsonl").read_bytes()
    for byte_count in [
        0,
        3,
        *range(40, len(complete_output), 301),
        len(complete_output) - 1,
        len(complete_output),
    ]:
        Path("out.jsonl").write_bytes(complete_output[:byte_count])
        # A line that lacks only its newline is complete.
        assert run_predict().resumed_count == complete_output[: byte_count + 1].count(b"\n")
        assert Path("out.jsonl").read_bytes() == complete_output


def test_predict_reranks_only_failed_or_changed_images(scenes, monkeypatch):
    Path("photos/1.jpg").write_text("not yet")
    assert run_predict().failed_count == 1
    Path("photos/1.jpg").write_bytes(scenes[1].image)
    Path("photos/2.jpg").write_bytes(scenes[3].image)
    os.utime("photos/2.jpg", (0, 0))  # simulates replacement by an older file
    with open("boxes.csv", "a") as file:
        file.write("photos/3.jpg,0,0,200,150,0,new\n")
    summary = run_predict()
    assert (summary.resumed_count, summary.ranked_count, summary.failed_count) == (3, 3, 0)
    assert read_lines_by_image()["photos/3.jpg"]["people"][-1]["rank"] == 1

    monkeypatch.chdir("photos")
    assert run_predict(".", output="../out.jsonl", boxes="../boxes.csv").resumed_count == 6
    assert len(read_lines_by_image("../out.jsonl")) == 6


def test_predict_rejects_conflicting_options_without_modifying_files(scenes):
    run_predict()
    Path("mine.jsonl").write_text('{"image": "a.jpg", "error": "mine"}\n')
    Path("only").mkdir()
    Path("only/boxes.csv").symlink_to("../boxes.csv")
    Path("only/photos").symlink_to("../photos")
    original_content = {file: file.read_bytes() for file in Path().glob("*.*")}
    for options, message in [
        ({"model": "most_center"}, "another model"),
        ({"boxes": shutil.copy("boxes.csv", "more.csv")}, "boxes from elsewhere"),
        ({"output": "photos"}, "is not a file"),
        ({"person_classes": ["player"]}, "class"),
        ({"person_classes": ["player"], "boxes": None}, "would do nothing"),
        ({"detector": "mine"}, "give one"),
        ({"config": "demo"}, "would do nothing"),
        ({"min_confidence": 0.5}, "row 2: the box has no confidence"),
        ({"shard": "0/2"}, "another shard"),
        ({"output": "mine.jsonl"}, "to show that predict wrote it"),
        ({"output": "boxes.csv"}, "was not written by predict"),
        ({"output": "boxes.csv", "overwrite": True}, "is an input"),
        ({"output": "boxes.csv", "overwrite": True, "boxes": "only"}, "is an input"),
        ({"output": "other.jpg", "overwrite": True}, "cannot be a .jpg"),
        ({"aspect": "1:1"}, "would do nothing"),
        ({"crops": "photos"}, "not a directory of earlier crops"),
        ({"crops": "new", "aspect": "tall"}, "such as 9:16"),
        ({"report": "photos"}, "not an earlier report"),
    ]:
        with pytest.raises(UserError, match=message):
            run_predict(**options)
    with (
        files.acquire_lock(Path(".out.jsonl.lock"), Path()),
        pytest.raises(UserError, match="Another"),
    ):
        run_predict()
    assert original_content == {file: file.read_bytes() for file in original_content}
    Path("out.jsonl").write_text("my notes")
    with pytest.raises(UserError, match="line 1, is not one that predict wrote"):
        run_predict()
    assert Path("out.jsonl").read_text() == "my notes"


@pytest.mark.slow
def test_predict_identifies_model_by_weights_not_path(scenes, finished_run):
    shutil.copytree(finished_run, "copy")
    run_predict("photos/0.jpg", model=str(finished_run))
    assert run_predict("photos/0.jpg", model="copy").resumed_count == 1
    stored = read_model(Path("copy"))
    stored.arrays["params"]["classifier"]["logits"]["bias"] = np.zeros(2, "f")
    write_model(Path("copy"), stored.info, stored.arrays)
    with pytest.raises(UserError, match="another model"):
        run_predict("photos/0.jpg", model="copy")


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_cover_every_image_once(scenes, first_index):
    for shard_index in range(first_index, first_index + 3):
        run_predict(shard=f"{shard_index}/3", output=f"{shard_index}.jsonl")
    shards = [list(read_lines_by_image(file)) for file in Path().glob("*.jsonl")]
    assert sorted(name for shard in shards for name in shard) == [
        f"photos/{index}.jpg" for index in range(6)
    ]
    assert max(map(len, shards)) < 6


def read_report(directory="report"):
    """Returns the sorted image names in the report's data files, and the thumbnail count."""
    scripts = re.findall(r'src="([^"]*data.js)"', Path(directory, "index.html").read_text())
    assert {Path(directory, script) for script in scripts} >= set(Path(directory).rglob("data.js"))
    text = "".join(file.read_text() for file in Path(directory).rglob("data.js"))
    return sorted(re.findall(r'"image": "(.*?)"', text)), len(list(Path(directory).rglob("*.jpg")))


def test_shards_share_report_and_concatenated_output_resumes(scenes):
    for shard_index in range(3):
        assert (
            run_predict(
                shard=f"{shard_index}/3", output=f"{shard_index}.jsonl", report="report"
            ).ranked_count
            < 6
        )
    expected = ([f"photos/{index}.jpg" for index in range(6)], 6)
    assert read_report() == expected
    Path("all.jsonl").write_bytes(b"".join(map(Path.read_bytes, Path().glob("?.jsonl"))))
    with pytest.raises(UserError, match="another model"):
        run_predict(output="all.jsonl", model="most_center")
    with pytest.raises(UserError, match="boxes from elsewhere"):
        run_predict(output="all.jsonl", boxes=shutil.copy("boxes.csv", "other.csv"))
    with contextlib.chdir("report"), pytest.raises(UserError, match="in which its shards were run"):
        run_predict("../photos", output="../all.jsonl", boxes="../boxes.csv")
    assert run_predict(output="all.jsonl", report="report").resumed_count == 6
    assert read_report() == expected


@pytest.mark.parametrize("shard", ["0/1", "1/2"])
def test_report_contains_only_requested_images(scenes, shard):
    for directory in ("public", "public/#recycle"):
        Path(directory).mkdir()
        Path(directory, "0.jpg").write_bytes(scenes[0].image)
    with open("boxes.csv", "a") as file:
        file.write("public/0.jpg,5,5,50,90,0\n")
    run_predict(report="report", shard=shard)
    run_predict("public", report="report")
    assert read_report() == (["public/0.jpg"], 1)
    assert len(read_lines_by_image()) > 1


def test_predict_retains_lines_of_unmounted_images(scenes):
    run_predict()
    original_content = Path("out.jsonl").read_bytes()
    Path("photos").rename("unmounted")
    Path("photos").mkdir()
    for inputs in ([], ["photos"]):
        with pytest.raises(UserError, match="photos"):
            predict(inputs, model="max_scale", output="out.jsonl", boxes="boxes.csv")
    Path("unmounted/0.jpg").rename("photos/0.jpg")
    summary = run_predict()
    assert (summary.resumed_count, summary.failed_count) == (1, 5)
    assert Path("out.jsonl").read_bytes() == original_content


def test_predict_retries_image_modified_during_ranking(scenes, monkeypatch):
    original_scores = rules.MaxScale.scores

    def rewrite_and_score(self, record, image):
        if record.name == "photos/2.jpg":
            Path(record.name).write_bytes(scenes[3].image)
        return original_scores(self, record, image)

    with monkeypatch.context() as patch:
        patch.setattr(rules.MaxScale, "scores", rewrite_and_score)
        assert "changed while" in run_predict().first_error
    assert run_predict().ranked_count == 1


def test_predict_records_input_errors_and_propagates_internal_errors(scenes, monkeypatch):
    original_iterdir, original_scores, error_type = Path.iterdir, rules.MaxScale.scores, MemoryError

    def list_or_deny(directory):
        if directory.name in ("lost+found", "closed"):
            raise PermissionError(13, "Permission denied")
        return original_iterdir(directory)

    def score_or_raise(self, record, image):
        if record.name == "photos/2.jpg":
            raise error_type
        return original_scores(self, record, image)

    for name in ("lost+found", "closed"):
        Path("photos", name).mkdir()
    monkeypatch.setattr(Path, "iterdir", list_or_deny)
    monkeypatch.setattr(rules.MaxScale, "scores", score_or_raise)
    summary = run_predict()
    assert (summary.ranked_count, summary.failed_count) == (5, 2)
    assert "photos/closed cannot be read" in summary.first_error
    assert "memory" in read_lines_by_image()["photos/2.jpg"]["error"]
    error_type = TypeError
    with pytest.raises(TypeError):
        run_predict()


def test_min_confidence_filters_boxes_from_file(scenes):
    rows = ["photos/0.jpg,5,5,50,90,0.3", "photos/0.jpg,60,5,50,90,0.6"]
    Path("boxes.csv").write_text("\n".join(["image,x,y,width,height,confidence", *rows]))
    for min_confidence, expected in ((None, [0.3, 0.6]), (0.5, [0.6])):
        run_predict("photos/0.jpg", min_confidence=min_confidence)
        assert [
            person["confidence"] for person in read_lines_by_image()["photos/0.jpg"]["people"]
        ] == expected


def test_predict_does_not_match_boxes_by_basename(scenes):
    shutil.copytree("photos", "others")
    with pytest.raises(UserError, match="boxes for none of these images"):
        run_predict("others")


def test_predict_reads_yolo_labels_from_separate_directory(scenes):
    Path("found").mkdir()
    Path("found/0.txt").write_text("0 0.5 0.5 0.25 0.5 0.75 12\n")
    Path("found/1.txt").write_text("7 0.1 0.1 0.1 0.1 0.9\n")
    with pytest.raises(UserError, match=r"classes 0 \(1\), 7 \(1\).*--person_classes"):
        run_predict("photos/1.jpg", boxes="found")
    assert run_predict(boxes="found", person_classes=["0"], model="max_confidence").empty_count == 5
    (person,) = read_lines_by_image()["photos/0.jpg"]["people"]
    assert (person["box"], person["score"], person["id"]) == ([96, 48, 160, 144], 0.75, "12")


@pytest.mark.slow
def test_face_model_requires_face_detector_and_warns_on_body_boxes(
    scenes, finished_run, capsys, offline
):
    info_file = Path(shutil.copytree(finished_run, "mine"), "model.json")
    info_file.write_text(info_file.read_text().replace('"body"', '"face"'))
    with pytest.raises(UserError, match="The face detector"):
        run_predict(model="mine", boxes=None)
    with pytest.raises(UserError, match="The face detector"):
        point_jax.load("mine").rank("photos/0.jpg")
    run_predict(model="mine")
    assert "look like body boxes" in capsys.readouterr().err


def test_report_has_one_thumbnail_per_image_and_is_excluded_from_inputs(scenes):
    exif = Image.Exif()
    exif[0x010F] = "a secret camera"
    Image.open("photos/0.jpg").copy().save("photos/0.jpg", exif=exif)
    for _ in range(2):
        run_predict(report="photos/report")
        assert len(read_lines_by_image()) == 6
    thumbnails = list(Path("photos/report/thumbnails").iterdir())
    assert len(thumbnails) == 6
    assert not any(b"secret" in file.read_bytes() for file in thumbnails)
    Path("photos/5.jpg").unlink()
    run_predict(report="photos/report")
    assert len(list(Path("photos/report/thumbnails").iterdir())) == 5
