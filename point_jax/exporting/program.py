"""A model as one pure function, from resized pixels and any number of boxes to the scores."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from data_pipelines.boxes import (
    Boxes,
    clip_boxes,
    convert_from_box_fractions,
    has_area,
    rescale_boxes,
)
from data_pipelines.errors import UserError
from data_pipelines.frames import FrameTransform
from data_pipelines.images.resize import PADDING_COLOR, resize_image
from data_pipelines.inputs import Arrays, Inputs
from data_pipelines.patches import PatchTransform
from data_pipelines.records import Pixels
from data_pipelines.tokens import PatchListTransform
from point_jax.rankers.point import PointRanker

Shapes = dict[str, jax.ShapeDtypeStruct]

# Replaces an invalid box. It is tiny, since other boxes are measured against the largest.
_PLACEHOLDER_BOX = np.array([0, 0, 0.01, 0.01], np.float32)


class Program(abc.ABC):
    """The exported function. Each subclass defines the pixel inputs of one kind of features.

    Attributes:
        pixel_shapes: The shape of each array of pixels, in terms of named dimensions.
        constraints: The constraints on those dimensions.
        metadata: What a caller needs to know in order to resize an image.
    """

    pixel_shapes: Mapping[str, str]
    constraints: tuple[str, ...] = ()
    metadata: dict[str, Any]

    def __init__(self, ranker: PointRanker) -> None:
        self.ranker = ranker
        self._variables = ranker.module.optimize_for_inference(ranker.variables)

    def __call__(self, inputs: Arrays) -> Arrays:
        """Returns the `scores`, `logits`, and any `clarity` and `faces`. It masks invalid boxes."""
        with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
            boxes = clip_boxes(inputs["boxes"], *inputs["size"])
            # The unclipped boxes are checked too, as a runtime's clipping may drop a NaN.
            mask = has_area(inputs["boxes"]) & has_area(boxes)
            valid: Any = {"boxes": jnp.where(mask[:, None], boxes, _PLACEHOLDER_BOX), "mask": mask}
            model_inputs = self._build_inputs(**(inputs | valid))
            results: Any = self.ranker.score_image(self._variables, model_inputs, jnp.asarray(mask))
            if "faces" in results:
                faces = convert_from_box_fractions(results["faces"], valid["boxes"])
                results["faces"] = jnp.where(mask[:, None], faces, 0)
            return results

    def get_input_shapes(self) -> Shapes:
        """Returns the shape and dtype of each input."""
        scope = jax.export.SymbolicScope(self.constraints)
        dtypes = dict.fromkeys(self.pixel_shapes, "uint8") | {"boxes": "float32", "size": "float32"}
        shapes = {**self.pixel_shapes, "boxes": "people, 4", "size": "2"}
        return {
            name: jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtypes[name])
            for name, shape in shapes.items()
        }

    def prepare_inputs(self, pixels: Pixels, boxes: Boxes) -> Arrays:
        """Returns the inputs for an image, with exactly the pixels that the ranker would use."""
        size = np.array(pixels.shape[1::-1], np.float32)
        clipped = clip_boxes(boxes, *pixels.shape[1::-1])
        geometry = {"boxes": boxes.astype(np.float32), "size": size}
        return self._prepare_pixels(pixels, clipped) | geometry

    @abc.abstractmethod
    def _prepare_pixels(self, pixels: Pixels, boxes: Boxes) -> Arrays: ...

    @abc.abstractmethod
    def _build_inputs(self, *args: Any, **inputs: Any) -> Inputs:
        """Applies the rest of the transform, on traced arrays."""


class _OnePassProgram(Program):
    def __init__(self, ranker: PointRanker, transform: FrameTransform) -> None:
        super().__init__(ranker)
        self._transform = transform
        self.pixel_shapes = {"photo": "height, width, 3"}
        self.constraints = (f"height <= {transform.size}", f"width <= {transform.size}")
        self.metadata = {"features": "one_pass", "side": transform.size}

    def _prepare_pixels(self, pixels: Pixels, boxes: Boxes) -> Arrays:
        size = self._transform.get_resized_size(*pixels.shape[1::-1])
        return {"photo": resize_image(pixels, *size)}

    def _build_inputs(self, photo: Any, boxes: Any, size: Any, mask: Any) -> Inputs:
        height, width, _ = photo.shape
        side = self._transform.size
        padding = np.array(PADDING_COLOR, np.uint8)
        frame: Any = jnp.concatenate(
            [photo, jnp.broadcast_to(padding, (height, side - width, 3))], 1
        )
        frame = frame.reshape(height, side, 3)  # or its width would be lowered as unknown
        frame = jnp.concatenate([frame, jnp.broadcast_to(padding, (side - height, side, 3))])
        resized_size: Any = jnp.asarray([width, height], np.float32)
        boxes = rescale_boxes(boxes, size, resized_size)
        return self._transform.build_inputs(frame, boxes, resized_size[0], resized_size[1], mask)


class _TokenProgram(Program):
    def __init__(self, ranker: PointRanker, transform: PatchListTransform) -> None:
        super().__init__(ranker)
        self._transform = transform
        stride, count = transform.stride, transform.patch_count
        self.pixel_shapes = {"photo": f"{stride} * rows, {stride} * columns, 3"}
        self.constraints = (f"rows * columns <= {count}",)
        self.metadata = {"features": "tokens", "side": stride, "patches": count}

    def _prepare_pixels(self, pixels: Pixels, boxes: Boxes) -> Arrays:
        size = self._transform.get_resized_size(*pixels.shape[1::-1])
        return {"photo": resize_image(pixels, *size)}

    def _build_inputs(self, photo: Any, boxes: Any, size: Any, mask: Any) -> Inputs:
        return self._transform.build_inputs(photo, boxes, size[0], size[1], mask)


class _PatchProgram(Program):
    def __init__(self, ranker: PointRanker, transform: PatchTransform) -> None:
        super().__init__(ranker)
        self._transform = transform
        patch = f"{transform.size}, {transform.size}, 3"
        self.pixel_shapes = {"photo": patch}
        self.pixel_shapes |= dict.fromkeys(("interior", "exterior"), f"people, {patch}")
        self.metadata = {"features": "patches", "side": transform.size}
        self.metadata |= {"reach": transform.exterior_offsets, "released": transform.released}

    def _prepare_pixels(self, pixels: Pixels, boxes: Boxes) -> Arrays:
        image, people = self._transform(pixels, boxes)
        return {"photo": image["scene"]} | {cue: people[cue] for cue in ("interior", "exterior")}

    def _build_inputs(self, photo: Any, boxes: Any, size: Any, mask: Any, **patches: Any) -> Inputs:
        cells = self._transform.compute_grid_cells(boxes, *size)
        return Inputs({"scene": photo}, patches | {"cells": cells})


_PROGRAMS: dict[type, Any] = {
    FrameTransform: _OnePassProgram,
    PatchListTransform: _TokenProgram,
    PatchTransform: _PatchProgram,
}


def create_program(ranker: PointRanker) -> Program:
    """Returns the program that suits a ranker's transform."""
    program_class = _PROGRAMS.get(type(ranker.transform))
    if program_class is None:
        raise UserError("A model with a custom transform is exported only as --format=folder.")
    program: Program = program_class(ranker, ranker.transform)
    program.metadata["box_kind"] = ranker.box_kind
    program.metadata["confidence_weight"] = ranker.confidence_weight
    return program
