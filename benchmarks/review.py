"""Measures the gain from reviewing images in the report, simulated with a dataset's labels.

python -m benchmarks.review --model=bodies --predictions=ranked.jsonl --data=DIR

The predictions are that shipped model's, on all of the dataset's images. The training images with
the smallest margins are labelled, and `train` fine-tunes on them as in the guide, so it holds some
of them out. An undetected important person counts as a miss.
"""

import contextlib
import csv
import io
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from absl import flags
from ml_collections import ConfigDict

from benchmarks.predictions import join_predictions
from data_pipelines.boxes import get_box_sizes
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.inputs import stack_padded
from data_pipelines.records import Record
from data_pipelines.utils.streams import raise_first_error
from point_jax import metrics
from point_jax.cli import runner
from point_jax.config import default_config, overridden
from point_jax.configs import read_config
from point_jax.detectors.matching import LOOSE_MIN_IOU
from point_jax.experiments import markdown
from point_jax.predicting.schema import get_boxes
from point_jax.probabilities import compute_confidence_penalties
from point_jax.rankers.encoding import EncodedImage
from point_jax.rankers.point import PointRanker
from point_jax.scoring import prediction_files
from point_jax.store.loading import load_model_info, load_ranker
from point_jax.training.run import train

FLAGS = flags.FlagValues()
flags.DEFINE_enum("model", "bodies", ["bodies", "faces"], "The shipped model.", FLAGS)
flags.DEFINE_string("predictions", None, "The output of predict.", FLAGS)
flags.DEFINE_string("data", None, runner.DATA_HELP, FLAGS)
flags.DEFINE_string("split", "test", "The split to score.", FLAGS)
flags.DEFINE_list("photos", ["25", "50", "100"], "The numbers of reviewed images.", FLAGS)
flags.DEFINE_integer("seeds", 3, "The number of runs for each mean.", flag_values=FLAGS)


class ReviewImage(NamedTuple):
    """An image's annotations and detections, with the margin between its top two scores."""

    annotated: Record
    detected: Record
    margin: float


def main() -> None:
    dataset = open_dataset(FLAGS.data, default_config().data)
    pool = sorted(_load_review_images(dataset, "train"), key=lambda image: image.margin)
    test_images = [
        image
        for image in _load_review_images(dataset, FLAGS.split)
        if image.annotated.is_important.any()
    ]
    shipped_ranker = _load_float32_ranker(FLAGS.model)
    # The backbone is frozen, so all models share the test images' features.
    batches = shipped_ranker.encode_records(image.detected for image in test_images)
    encoded = list(raise_first_error(itertools.chain.from_iterable(batches)))

    def build_row(review_count: int, rankers: Sequence[PointRanker]) -> list[Any]:
        results = [_evaluate_ranker(ranker, test_images, encoded, dataset) for ranker in rankers]
        scores = [result["mAP"] for result in results]
        low, high = np.mean([result["mAP_interval"] for result in results], axis=0)
        return [
            review_count,
            f"{np.mean(scores):.1f} ± {np.std(scores):.1f}",
            f"{low:.1f}–{high:.1f}",
        ]

    rows = [build_row(0, [shipped_ranker])]
    config = read_config("dino")
    for review_count in map(int, FLAGS.photos):
        tuned_rankers = [
            _fine_tune_ranker(config, pool[:review_count], seed) for seed in range(FLAGS.seeds)
        ]
        rows.append(build_row(review_count, tuned_rankers))
    print(markdown.format_table(["Reviewed", f"{FLAGS.split} mAP", "95% interval"], rows))


def _load_float32_ranker(model: str | Path) -> PointRanker:
    return cast(PointRanker, load_ranker(model, dtype="float32"))


def _load_review_images(dataset: Dataset, split: str) -> list[ReviewImage]:
    """Labels the detections with a loose overlap, as a reviewer accepts approximate boxes."""
    box_kind = load_model_info(FLAGS.model).box_kind
    images = []
    for record, prediction in join_predictions(Path(FLAGS.predictions), dataset.get_split(split)):
        boxes = get_boxes(prediction)
        labels = prediction_files.transfer_labels(
            boxes, box_kind, record, dataset.box_kind, LOOSE_MIN_IOU
        )
        scores = np.sort([person["score"] for person in prediction["people"]])
        margin = scores[-1] - scores[-2] if len(scores) > 1 else np.inf
        confidence = np.array([person.get("confidence", np.nan) for person in prediction["people"]])
        detected = Record(prediction["image"], boxes, labels=labels, confidence=confidence)
        images.append(ReviewImage(record, detected, margin))
    return images


def _fine_tune_ranker(
    config: ConfigDict, reviewed: Sequence[ReviewImage], seed: int
) -> PointRanker:
    with tempfile.TemporaryDirectory() as work_directory, contextlib.redirect_stderr(io.StringIO()):
        labels_path = Path(work_directory, "labels.csv")
        with labels_path.open("w", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow(["image", "x", "y", "width", "height", "important"])
            for _, image, _ in reviewed:
                rows = np.column_stack(
                    [image.boxes[:, :2], get_box_sizes(image.boxes), image.is_important]
                )
                writer.writerows([image.image, *row] for row in rows.round(2).tolist())
        settings = {
            "data.path": str(labels_path),
            "train.init_from": FLAGS.model,
            "train.seed": seed,
        }
        config = overridden(config, settings)
        for split_seed in itertools.count(100 * seed):  # retries until no split is empty
            config = overridden(config, {"data.split_seed": split_seed})
            splits = open_dataset(str(labels_path), config.data).splits
            if sum(bool(split.labelled_indices) for split in splits.values()) == 3:
                break
        train(config, Path(work_directory, "run"))
        return _load_float32_ranker(Path(work_directory, "run"))


def _evaluate_ranker(
    ranker: PointRanker,
    images: Sequence[ReviewImage],
    encoded: Sequence[EncodedImage[Any]],
    dataset: Dataset,
) -> dict[str, Any]:
    relate = jax.jit(ranker.module.apply, static_argnames="method")
    max_person_count = max(features.person_count for features in encoded)
    image_results = []
    for (annotated, detected, _), features in zip(images, encoded, strict=True):
        logits = np.zeros(0)
        if features.person_count:
            people = stack_padded([features.people], 1, max_person_count)
            mask = np.arange(max_person_count)[None] < features.person_count
            class_logits = relate(
                ranker.variables, people, features.event[None], mask, method="relate"
            )
            logits = np.diff(np.asarray(class_logits)[mask])[:, 0]
            penalties = compute_confidence_penalties(detected.get_numeric_field("confidence"))
            logits = logits - ranker.confidence_weight * penalties
        box_kind = str(ranker.box_kind)
        labels = prediction_files.transfer_labels(
            detected.boxes, box_kind, annotated, dataset.box_kind
        )
        image_results.append(metrics.evaluate_image(annotated, logits, labels))
    return metrics.summarize_results(image_results)


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["predictions", "data"])
