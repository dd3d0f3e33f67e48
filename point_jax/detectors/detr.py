"""Detects bodies with DETR, in batches on all devices of this process."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, UInt8

from data_pipelines import images
from data_pipelines.errors import UserError
from data_pipelines.images.resize import PADDING_COLOR, resize_image
from data_pipelines.inputs import stack_padded
from data_pipelines.packing import dispatch_by_shape
from data_pipelines.records import Pixels, Record
from data_pipelines.utils.hashing import hash_files
from data_pipelines.utils.prefetch import map_batches, map_in_threads
from data_pipelines.utils.streams import iter_batches, raise_first_error
from point_jax.detectors.base import DETECTORS, Detector, UnavailableDetectorError
from point_jax.models.attention import can_fuse_attention
from point_jax.models.build import Variables, resolve_dtype
from point_jax.models.detr import HEAD_DIM, PERSON_CLASS, DetrNetwork, get_checkpoint_key
from point_jax.models.features import get_child_variables
from point_jax.models.trunks import weights as weight_files
from point_jax.models.trunks.resnet import ResNet
from point_jax.runtime import compilation_cache, devices, parallel, trace_cache
from point_jax.runtime.forking import check_not_forked

WEIGHTS = "facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"

_MAX_STRETCH = 1.2  # beyond this, a panorama is padded instead
# Converts a center and a size to left, top, right and bottom.
_TO_CORNERS = np.kron([[1, 1], [-0.5, 0.5]], np.eye(2))


class _LetterboxedImage(NamedTuple):
    record: Record
    frame: Pixels
    # The frame's width and height, twice, in pixels of the image.
    frame_extent: Float[np.ndarray, "4"]


@DETECTORS.register("detr")
class Detr(Detector):
    """The DETR detector with a ResNet-50. `weights` is a file, a directory or a hub name.

    Attributes:
        frame_sizes: The compiled widths and heights. An image is resized to the one of the closest
            aspect ratio.
    """

    finds = "body"
    frame_sizes = ((704, 384), (640, 448), (544, 544), (448, 640), (384, 704))
    default_min_confidence = 0.85
    most_overlap = 0.4
    is_slow = True
    _display_name = "DETR"
    _map_batches = staticmethod(map_batches)

    def __init__(self, weights: str | None = None, min_confidence: float | None = None) -> None:
        check_not_forked()
        file = _locate_weights(weights)
        digest = f" ({hash_files([file])})" if weights else ""
        super().__init__(self._display_name + digest, min_confidence)
        compilation_cache.enable_cache()
        self._detect = self._bind_network(file)
        batch_size, device_count = devices.choose_batch_size(), parallel.get_local_device_count()
        self._window_size = batch_size * device_count
        self._batch_sizes = [size * device_count for size in choose_batch_sizes(batch_size)]

    def __call__(self, record: Record) -> Record:
        return next(raise_first_error(self.detect_each([record])))

    def detect_each(
        self, records: Iterable[Record | UserError], scale_needed: images.ScaleNeeded | None = None
    ) -> Iterator[Record | UserError]:
        check_not_forked()
        size = self._window_size
        letterboxed = map_in_threads(
            lambda record: self._letterbox_image(self.decode_record(record, scale_needed)),
            records,
            size,
        )
        windows = iter_batches(letterboxed, size)
        return itertools.chain.from_iterable(self._map_batches(self._dispatch_window, windows))

    def scale_needed(self, width: int, height: int) -> float:
        return max(np.divide(self._get_resized_size(width, height), (width, height)))

    def _choose_frame_size(self, width: int, height: int) -> tuple[int, int]:
        return min(
            self.frame_sizes,
            key=lambda frame: abs(math.log(frame[0] * height / (frame[1] * width))),
        )

    def _get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        scales = np.divide(self._choose_frame_size(width, height), (width, height))
        size = np.minimum(scales, _MAX_STRETCH * scales.min()) * (width, height)
        return tuple(np.maximum(size.round(), 1).astype(int).tolist())

    def _letterbox_image(self, record: Record) -> _LetterboxedImage:
        loaded = images.load_image(record, lambda *_: 0)  # at the scale of its earlier decoding
        frame_size = self._choose_frame_size(*loaded.size)
        width, height = self._get_resized_size(*loaded.size)
        frame = np.full((*frame_size[::-1], 3), PADDING_COLOR, np.uint8)
        frame[:height, :width] = resize_image(loaded.pixels, width, height)
        frame_extent = np.tile(np.multiply(loaded.size, frame_size) / (width, height), 2)
        return _LetterboxedImage(record, frame, frame_extent)

    def _bind_network(self, file: Path) -> Callable[[np.ndarray], Array]:
        detect = _load_network(file, file.stat().st_mtime_ns)
        return lambda frames: detect(parallel.shard_batch(frames))

    def _dispatch_window(
        self, window: Sequence[_LetterboxedImage | UserError]
    ) -> Iterator[Record | UserError]:
        """Dispatches `window` in batches of one frame size. Iterating the result blocks."""

        def dispatch_batch(_: object, batch: list[_LetterboxedImage]) -> Array:
            slot_count = next(size for size in self._batch_sizes if size >= len(batch))
            return self._detect(stack_padded([item.frame for item in batch], slot_count))

        outputs = dispatch_by_shape(
            window,
            lambda item: None if isinstance(item, UserError) else item.frame.shape,
            lambda _: self._batch_sizes[-1],
            dispatch_batch,
        )
        return (
            item if isinstance(item, UserError) else self._to_record(item, *outputs[index])
            for index, item in enumerate(window)
        )

    def _to_record(self, letterboxed: _LetterboxedImage, outputs: Array, row: int) -> Record:
        queries = np.asarray(outputs).reshape(-1, *outputs.shape[-2:])[row].astype(np.float64)
        boxes = queries[:, :4] @ _TO_CORNERS * letterboxed.frame_extent
        return self.attach_detections(letterboxed.record, boxes, queries[:, 4])


@DETECTORS.register("detr_fast")
class FastDetr(Detr):
    """DETR on fewer pixels. Its low threshold suits a model that weighs each box's confidence."""

    frame_sizes = ((576, 320), (512, 352), (416, 416), (352, 512), (320, 576))
    default_min_confidence = 0.5
    _display_name = "DETR at 512×352"


def initialize_variables() -> Any:
    return DetrNetwork().init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)))


def read_variables(file: Path) -> Variables:
    """Returns the network's variables, from a file in transformers' layout."""
    shapes = trace_cache.eval_shape_cached(initialize_variables, "DETR")
    try:
        state = weight_files.read_state_dict(file)
        variables = {}
        for path, expected in flatten_dict(shapes).items():
            keys = [get_checkpoint_key(path[1:])]
            variables[path] = weight_files.convert_parameter(state, keys, expected.shape)
        return unflatten_dict(variables)
    except UserError as error:
        raise UserError(
            f"{file} does not hold the weights of {WEIGHTS.partition('@')[0]}: {error}."
        ) from None


def _locate_weights(weights: str | None) -> Path:
    if weights and Path(weights).expanduser().is_dir():
        weights = str(Path(weights, "model.safetensors"))
    try:
        return weight_files.locate_weights(weights or WEIGHTS)
    except UserError as error:
        if weights:
            raise UserError(f"The detector {error}; check --detector.") from error
        raise UnavailableDetectorError(
            f"The body detector {error}, and pass it as --detector=FILE, or in Python as "
            "load(model, detector=FILE)."
        ) from error


def choose_batch_sizes(device_batch_size: int) -> list[int]:
    """Returns the batch sizes that are compiled for each frame, in ascending order.

    A window of images is divided among the frame sizes, so the largest is half of the device's.
    """
    largest = max(device_batch_size // 2, min(device_batch_size, 4))
    return sorted({1, math.ceil(largest / 4), largest})


def build_network(platform: str, dtype: np.dtype) -> DetrNetwork:
    return DetrNetwork(fused_attention=can_fuse_attention(platform, dtype, HEAD_DIM))


def optimize_variables(variables: Variables, dtype: np.dtype, platform: str) -> Variables:
    """Folds the batch norms, and casts the convolutions' kernels to `dtype`."""
    trunk = ResNet("resnet50")
    folded = trunk.for_ranking(get_child_variables("trunk", variables), dtype)
    if platform == "cpu":
        folded = trunk.for_cpu(folded)
    return {"params": variables["params"] | {"trunk": folded["params"]}}


def detect_people(
    network: DetrNetwork,
    dtype: np.dtype,
    variables: Variables,
    frames: UInt8[Array, "batch height width 3"],
) -> Float[Array, "batch queries 5"]:
    """Returns each query's box center, box size, and confidence of being a person."""
    outputs: Any = network.apply(variables, ResNet().normalise(frames).astype(dtype))
    logits, boxes = outputs
    return jnp.concatenate([boxes, jax.nn.softmax(logits)[..., PERSON_CLASS, None]], axis=-1)


@functools.lru_cache(maxsize=1)
def _load_network(file: Path, modified: int) -> Callable[[Any], Array]:
    """Returns `detect_people` with the file's weights, pmapped over sharded frames."""
    platform = jax.default_backend()
    dtype = resolve_dtype("auto", platform)
    network = build_network(platform, dtype)
    optimize = functools.partial(optimize_variables, dtype=dtype, platform=platform)
    detect = functools.partial(detect_people, network, dtype)
    prepare = jax.jit(trace_cache.cache_trace(optimize, f"preparing of DETR in {dtype}"))
    # `jax.export` cannot serialize fused attention.
    trace_name = None if network.fused_attention else f"DETR in {dtype}"
    forward = parallel.map_forward(trace_cache.cache_trace(detect, trace_name))
    return functools.partial(forward, prepare(parallel.replicate_tree(read_variables(file))))
