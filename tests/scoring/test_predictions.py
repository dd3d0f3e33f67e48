import json

import pytest
from helpers import make_mat_entry, write_dataset

from data_pipelines.errors import UserError
from point_jax.scoring.evaluator import evaluate

RECTS = [[0, 0, 10, 20], [20, 0, 10, 20], [40, 0, 10, 20]]
FIRST_BOX, SECOND_BOX, THIRD_BOX = [0, 0, 10, 20], [20, 0, 30, 20], [40, 0, 50, 20]


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    splits = {"test": [make_mat_entry(RECTS, [0, 1, 0])] * 2}
    return str(write_dataset(tmp_path_factory.mktemp("data"), splits))


@pytest.fixture
def prediction_evaluator(dataset_path, tmp_path):
    def evaluate_lines(*lines, **options):
        file = tmp_path / "predictions.jsonl"
        file.write_text(
            "\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        )
        return evaluate(dataset_path, predictions=str(file), **options)

    return evaluate_lines


def make_line(*boxes, image="Images/test/0002.jpg", **extra_fields):
    """Returns a prediction line whose scores decrease in the order of `boxes`."""
    people = [{"box": box, "score": 1 / rank} for rank, box in enumerate(boxes, 1)]
    return {"image": image, "people": people[::-1]} | extra_fields


@pytest.mark.parametrize(
    ("second_line", "expected_precision"),
    [
        (make_line(SECOND_BOX, FIRST_BOX, THIRD_BOX), 1),
        (make_line(THIRD_BOX, [21, 1, 31, 22]), 1 / 4),
        (make_line([50, 30, 60, 40], FIRST_BOX, SECOND_BOX), 1 / 6),
        (make_line([21, 0, 31, 20], SECOND_BOX), 1 / 4),
        (make_line([40, 0, 60, 40], width=128, height=96), 1),
        (make_line(SECOND_BOX, image="D:\\ncaa\\Images\\test\\0002.jpg"), 1),
        (make_line([26, 0, 36, 20], FIRST_BOX), 0),
        (make_line(), 0),
        (make_line(SECOND_BOX, image="Images/val/0002.jpg"), 0),
        (make_line(SECOND_BOX, image="0002.jpg"), 0),
        ({"image": "Images/test/0002.jpg", "error": "truncated"}, 0),
    ],
)
def test_evaluate_matches_images_by_path_and_people_by_iou(
    prediction_evaluator, second_line, expected_precision
):
    results = prediction_evaluator(
        make_line(SECOND_BOX, image="/elsewhere/Images/test/0001.jpg"), "", second_line
    )
    assert results["images"] == 2
    assert results["mAP"] == pytest.approx(50 * (1 + expected_precision))


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [
        ('{"image": "a.jpg", "peo', "not a prediction"),
        ("[1, 2]", "not a prediction"),
        ({"image": "a.jpg"}, "no 'people'"),
        ({"image": "a.jpg", "people": [{"box": FIRST_BOX, "score": float("nan")}]}, "finite"),
        (make_line([1, 2, 3], image="a.jpg"), "four"),
        (make_line([20, 0, 10, 20], image="a.jpg"), "x, y, width, height"),
        (make_line([0.1, 0.1, 0.5, 0.5], image="a.jpg"), "fractions"),
        (make_line(FIRST_BOX), "second line"),
    ],
)
def test_evaluate_reports_line_number_of_invalid_prediction(
    prediction_evaluator, invalid_line, message
):
    with pytest.raises(UserError, match=rf"predictions\.jsonl, line 2,.*{message}"):
        prediction_evaluator(make_line(SECOND_BOX), invalid_line)


def test_evaluate_rejects_predictions_with_no_image_in_split(prediction_evaluator):
    with pytest.raises(UserError, match="no image of this split"):
        prediction_evaluator(make_line(SECOND_BOX, image="holiday.jpg"))


def test_evaluate_overwrites_only_earlier_evaluation_output(prediction_evaluator, tmp_path):
    output = tmp_path / "new" / "scores.json"
    prediction_evaluator(make_line(FIRST_BOX), output=str(output))
    assert prediction_evaluator(make_line(SECOND_BOX), output=str(output)) == json.loads(
        output.read_text()
    )
    with pytest.raises(UserError, match="another --output"):
        prediction_evaluator(make_line(SECOND_BOX), output=str(tmp_path / "predictions.jsonl"))
