"""Exports a model as StableHLO or ONNX, after verifying that the export gives the same scores."""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from data_pipelines import images
from data_pipelines.boxes import rescale_boxes
from data_pipelines.datasets.synthetic import generate_scene
from data_pipelines.errors import UserError
from data_pipelines.images.resize import resize_image
from data_pipelines.inputs import Arrays
from data_pipelines.records import Record
from data_pipelines.utils import files
from data_pipelines.utils.streams import raise_first_error
from point_jax.exporting.program import Program, create_program
from point_jax.rankers.point import PointRanker
from point_jax.store.loading import has_custom_modules, load_model_info, load_ranker

TOLERANCE = 1e-4
_LOGIT_TOLERANCE = 1e-3  # detects an error even where the scores saturate
_FACE_TOLERANCE = 0.1  # in pixels
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_VERIFICATION_CASES = (((500, 333), 5), ((240, 427), 1))  # each image's size and person count

Runner = Callable[[Arrays], Arrays]


def export_portable(model: str, file_format: str, file: Path, config: str | None = None) -> float:
    """Writes the file, and returns the largest difference between its scores and the model's."""
    if file.exists():
        raise UserError(f"{file} exists already; choose another --output.")
    if file_format == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError('ONNX needs two more packages; in the checkout, run pip install ".[onnx]".')
    method = load_model_info(model).method
    if method != "point":
        raise UserError(f"{model} is a {method} model, which is exported only as --format=folder.")
    file.parent.mkdir(parents=True, exist_ok=True)
    ranker = load_ranker(model, config, dtype="float32")
    assert isinstance(ranker, PointRanker)
    program = create_program(ranker)
    try:
        content, run = SERIALIZERS[file_format](program)
    except (NotImplementedError, TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        if not has_custom_modules(model):
            raise
        raise UserError(
            f"A custom module cannot be exported as {file_format}, because of this: {error}. "
            "docs/exporting.md lists what a module may use."
        ) from None
    difference = verify_export(program, run)
    files.write_atomically(file, [content])
    return difference


def serialize_stablehlo(program: Program) -> tuple[bytes, Runner]:
    """Returns a serialized `jax.export.Exported`, and a function that runs those bytes."""
    exported = jax.export.export(jax.jit(program), platforms=_PLATFORMS)(program.get_input_shapes())
    content = exported.serialize()
    return bytes(content), jax.export.deserialize(content).call


def serialize_onnx(program: Program) -> tuple[bytes, Runner]:
    """Returns a serialized ONNX model, and a function that runs those bytes."""
    import onnxruntime  # late, as only an extra installs these

    from point_jax.exporting.to_onnx import to_onnx

    model = to_onnx(program, program.get_input_shapes())
    model.metadata_props.add(key="point_jax", value=json.dumps(program.metadata))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return content, lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


SERIALIZERS = {"stablehlo": serialize_stablehlo, "onnx": serialize_onnx}


def verify_export(program: Program, run: Runner) -> float:
    """Ranks synthetic scenes with `run` and the ranker. Returns the largest difference."""
    max_difference = 0.0
    for index, (size, person_count) in enumerate(_VERIFICATION_CASES):
        scene = generate_scene("val", index)
        pixels = resize_image(images.decode_image(scene), *size)
        boxes = np.round(rescale_boxes(scene.boxes[:person_count], images.size_of(scene), size))
        # `rank` would warn that the scenes' boxes are not faces.
        (expected,) = raise_first_error(program.ranker.rank_each([Record(pixels, boxes)]))
        actual = run(program.prepare_inputs(pixels, boxes))
        differences = np.hstack(
            [actual["scores"] - expected.scores, actual.get("clarity", 0) - (expected.clarity or 0)]
        )
        max_difference = float(np.abs(differences).max(initial=max_difference))
        logits_agree = np.allclose(
            actual["logits"], expected.logits, _LOGIT_TOLERANCE, _LOGIT_TOLERANCE
        )
        face_errors = np.abs(actual["faces"] - expected.faces) if "faces" in actual else 0
        if not np.all(face_errors <= _FACE_TOLERANCE):
            raise UserError(
                f"The export gives the faces {actual['faces']}, where the model gives "
                f"{expected.faces}. Nothing was written; use another --format."
            )
        if not (max_difference <= TOLERANCE and logits_agree):
            raise UserError(
                f"The export gives scores {actual['scores']} and logits {actual['logits']}, where "
                f"the model gives {expected.scores} and {expected.logits}. Nothing was written; "
                "use another --format."
            )
    return max_difference
