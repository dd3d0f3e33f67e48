"""Trains the two shipped models, with their clarity and face locator, on the images of open.csv.

python -m recipes.shipped --photos=DIR

point_jax/shipped/README.md describes the data, and credits it.
"""

import copy
import csv
import dataclasses
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from ml_collections import ConfigDict

from data_pipelines import images
from data_pipelines.boxes import BoxKind, compute_iou, get_box_sizes, scale_boxes
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.opening import open_dataset
from data_pipelines.formats.classes import ClassSelection
from data_pipelines.formats.reader import read_annotations
from data_pipelines.inputs import ENCODED
from data_pipelines.records import Record
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import raise_first_error
from point_jax.cli import runner
from point_jax.config import overridden
from point_jax.configs import read_config
from point_jax.detectors.base import Detector
from point_jax.detectors.factory import DetectorFactory
from point_jax.detectors.matching import LOOSE_MIN_IOU
from point_jax.models.point import Point
from point_jax.rankers.clarity import ClarityInputs, fit_clarity
from point_jax.rankers.point import PointRanker
from point_jax.rankers.point_settings import CLARITY_KEY, SAFE_IN_BFLOAT16_KEY
from point_jax.runtime import compilation_cache
from point_jax.scoring.prediction_files import transfer_labels
from point_jax.store import shipped
from point_jax.store.model import StoredModel, build_stored_model, read_model, write_model
from point_jax.store.runs import RunRecord
from point_jax.training.loop import Trainer
from recipes.face_locator import make_example, train_face_locator

LABELS_PATH = Path(__file__).with_name("open.csv")
CLARITY_TARGETS = {"clear": 1.0, "weak": 0.5, "none": 0.0}
_FOLD_COUNT = 4
_DETECTIONS_FILE = "detected.csv"
# These were chosen on the train and val splits of events.
FRAME_SIZES: dict[BoxKind, int] = {"body": 280, "face": 448}
RANKING_SETTINGS: dict[BoxKind, dict[str, Any]] = {
    "body": {"detector": "detr_fast", "confidence_weight": 2.0},
    "face": {"confidence_weight": 4.0},
}
# Corrects clarity's log-odds, as a main person is more common in these images than at events.
CLARITY_OFFSET = -0.4
_LOCATOR_WIDTH, _LOCATOR_STEP_COUNT = 64, 1200
_FACE_TO_HEAD_SCALE = 0.75

FLAGS = flags.FlagValues()
flags.DEFINE_string("photos", None, "The directory that contains the images/ of open.csv.", FLAGS)
flags.DEFINE_multi_string("detector", [], runner.DETECTOR_HELP, FLAGS)
flags.DEFINE_string(
    "output", str(shipped.DIRECTORY), "The output directory for the two models.", FLAGS
)


def main() -> None:
    compilation_cache.enable_cache()
    detectors = DetectorFactory(FLAGS.detector).copy_with_default(
        RANKING_SETTINGS["body"]["detector"]
    )
    for box_kind, name in shipped.NAMES.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            work_directory = Path(temporary_directory)
            (work_directory / "images").symlink_to(Path(FLAGS.photos, "images").absolute())
            (work_directory / "labels.csv").write_bytes(LABELS_PATH.read_bytes())
            config = overridden(read_config("dino"), {"model.frame_size": FRAME_SIZES[box_kind]})
            labels_path = work_directory / "labels.csv"
            model = train_shipped(config, labels_path, detectors.get_detector(box_kind), box_kind)
            if box_kind == "body":
                model = add_face_locator(model, labels_path, detectors.get_detector("face"))
        model = apply_ranking_settings(model)
        write_model(Path(FLAGS.output, name), model.info, model.arrays)
        print(f"Wrote {Path(FLAGS.output, name)}.")


def train_shipped(
    config: ConfigDict, labels_path: Path, detector: Detector, box_kind: BoxKind
) -> StoredModel:
    """Trains on detected boxes of all images, and writes working files beside `labels_path`."""
    detections_path = labels_path.with_name(_DETECTIONS_FILE)
    _write_detections(labels_path, detector, detections_path)
    config = overridden(config, {"data.path": str(detections_path), "data.box_kind": box_kind})
    dataset = open_dataset(str(detections_path), config.data)
    split = dataset.get_split("val")
    with labels_path.open() as stream:
        targets = {row["image"]: CLARITY_TARGETS[row["clarity"]] for row in csv.DictReader(stream)}

    # Clarity is fitted on out-of-fold scores.
    clarity_inputs = {}
    for fold in range(_FOLD_COUNT):
        held_out = range(fold, len(split), _FOLD_COUNT)
        run_directory = labels_path.parent / f"fold{fold}"
        trainer = _train_fold(config, dataset, held_out, run_directory)
        assert trainer.encoder
        trainer.encoder.encode_split(split, held_out)  # includes images without an important person
        rankings = raise_first_error(
            trainer.build_ranker(read_model(run_directory).arrays).rank_each(
                split[i] for i in held_out
            )
        )
        for index, ranking in zip(held_out, rankings, strict=True):
            image, people = trainer.encoder.feature_cache.read_features(split[index])
            clarity_inputs[split.names[index]] = ClarityInputs(
                ranking.logits, people[ENCODED], image[ENCODED]
            )
    clarity = fit_clarity(list(clarity_inputs.values()), [targets[name] for name in clarity_inputs])

    _train_fold(config, dataset, (), labels_path.parent / "all")
    model = read_model(labels_path.parent / "all")
    # Users' datasets must not inherit this one's reader options, which fix the box kind.
    trained_on = dataclasses.replace(model.info.trained_on, reading={})
    settings = {**model.info.settings, SAFE_IN_BFLOAT16_KEY: True}  # see benchmarks.precision
    info = dataclasses.replace(model.info, settings=settings, trained_on=trained_on)
    return dataclasses.replace(model, info=info, arrays=model.arrays | {CLARITY_KEY: clarity})


def apply_ranking_settings(model: StoredModel) -> StoredModel:
    """Returns `model` with its `RANKING_SETTINGS` and `CLARITY_OFFSET`, which are not trained."""
    arrays = copy.deepcopy(model.arrays)
    arrays[CLARITY_KEY]["bias"] = np.asarray(arrays[CLARITY_KEY]["bias"] + CLARITY_OFFSET)
    return _update_model(model, RANKING_SETTINGS[model.info.box_kind], arrays)


def _update_model(
    model: StoredModel, changes: Mapping[str, Any], arrays: dict[str, Any]
) -> StoredModel:
    architecture = model.info.settings["architecture"] | changes
    settings = {**model.info.settings, "architecture": architecture}
    return build_stored_model(dataclasses.replace(model.info, settings=settings), arrays)


def add_face_locator(
    model: StoredModel,
    labels_path: Path,
    face_detector: Detector,
    step_count: int = _LOCATOR_STEP_COUNT,
) -> StoredModel:
    """Returns `model`, a result of `train_shipped` on bodies, with a trained face locator."""
    ranker = PointRanker.restore(model.info.settings, model.arrays, "body")
    bodies = {
        record.name: record.boxes
        for record in _read_records(labels_path.with_name(_DETECTIONS_FILE))
    }
    records = [record for record in _read_records(labels_path) if record.name in bodies]
    detected = raise_first_error(face_detector.detect_each(records))
    examples = []
    for record, faces in zip(
        create_progress_bar("Encoding", len(records), records), detected, strict=True
    ):
        # The annotations also have heads that face away, which a face detector misses.
        is_missed = (compute_iou(record.boxes, faces.boxes) < LOOSE_MIN_IOU).all(axis=1)
        targets = np.vstack(
            [faces.boxes, scale_boxes(record.boxes[is_missed], _FACE_TO_HEAD_SCALE)]
        )
        cells, grid = _compute_cells(ranker, record)
        examples.append(
            make_example(cells, grid, images.size_of(faces), targets, bodies[record.name])
        )

    arrays = copy.deepcopy(model.arrays)
    arrays["params"]["features"]["face_locator"] = train_face_locator(
        examples, _LOCATOR_WIDTH, step_count
    )
    return _update_model(model, {"face_locator_width": _LOCATOR_WIDTH}, arrays)


def _compute_cells(ranker: PointRanker, record: Record) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens that a face locator takes, and their grid."""
    inputs = ranker.batch(record.image, record.boxes).images
    cells = _apply_trunk(ranker.module, ranker.variables, inputs["patches"], inputs["grid"])
    return np.asarray(cells[0], np.float32), inputs["grid"][0]


@functools.partial(jax.jit, static_argnums=0)
def _apply_trunk(module: Point, variables: Any, *inputs: Any) -> Any:
    return module.apply(variables, method=lambda bound: bound.features.compute_cells(*inputs))[1]


def _read_records(path: Path) -> list[Record]:
    return [entry.to_raw_record() for entry in read_annotations(path, ClassSelection()).entries]


def _write_detections(labels_path: Path, detector: Detector, output_path: Path) -> None:
    """Writes the detector's boxes, each with the label of its face, as one split named val."""
    records = _read_records(labels_path)
    detected = create_progress_bar(
        "Detecting", len(records), raise_first_error(detector.detect_each(records))
    )
    with output_path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", "x", "y", "width", "height", "important", "split"])
        for detections, record in zip(detected, records, strict=True):
            labels = transfer_labels(
                detections.boxes, str(detector.finds), record, "face", LOOSE_MIN_IOU
            )
            boxes = np.hstack([detections.boxes[:, :2], get_box_sizes(detections.boxes)]).round(2)
            for box, label in zip(boxes.tolist(), labels, strict=True):
                writer.writerow([record.name, *box, int(label), "val"])


def _train_fold(
    config: ConfigDict, dataset: Dataset, held_out: Sequence[int], run_directory: Path
) -> Trainer:
    """Trains without `held_out`. Only the last step is validated, so no checkpoint is selected."""
    split = dataset.get_split("val")
    train_indices = [index for index in split.labelled_indices if index not in held_out]
    val_indices = [index for index in split.labelled_indices if index in held_out]
    splits = {
        "train": dataclasses.replace(split, labelled_indices=train_indices),
        "val": dataclasses.replace(split, labelled_indices=val_indices or train_indices),
    }
    config = overridden(config, {"train.validate_every": config.train.steps})
    record = RunRecord(config, dataset.box_kind, dataset.digest, frozenset(split.content_digests))
    run_directory.mkdir()
    trainer = Trainer(record, dataclasses.replace(dataset, splits=splits), run_directory)
    start, state = trainer.restore_or_initialize()
    trainer.run_steps(state, start)
    return trainer


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["photos"])
