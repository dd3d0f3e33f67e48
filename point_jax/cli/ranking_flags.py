"""The flags that `predict` and `reframe` share, and the pipeline that they describe."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from data_pipelines.errors import UserError
from data_pipelines.formats.box_kinds import resolve_box_kind
from data_pipelines.utils import paths
from point_jax.cli import runner
from point_jax.detectors.annotations import AnnotationDetector, MediaFiles
from point_jax.detectors.base import Detector
from point_jax.detectors.factory import DetectorFactory
from point_jax.rankers.base import Ranker
from point_jax.store import shipped
from point_jax.video.options import VideoOptions

_LOGGER = logging.getLogger(__name__)


class RankingPipeline(NamedTuple):
    """The objects that the flags describe.

    Attributes:
        media_files: The files to rank, including any that only --boxes lists.
        dependency_files: The annotation and weight files that are read.
    """

    model_name: str
    ranker: Ranker
    detector: Detector
    video_options: VideoOptions
    media_files: MediaFiles
    dependency_files: Sequence[Path]


@dataclasses.dataclass(frozen=True)
class RankingFlags:
    """The values of the flags that `define_ranking_flags` defines."""

    model: str | None = None
    boxes: str | None = None
    person_classes: Sequence[str] = ()
    detector: str | None = None
    min_confidence: float | None = None
    config: str | None = None
    dtype: str = "auto"
    fps: float | None = None
    refresh: float | None = None
    motion: float | None = None
    speaker_weights: str | None = None

    def build_pipeline(
        self, media_files: MediaFiles, input_paths: Sequence[Path]
    ) -> RankingPipeline:
        """Loads the model and the detector for `media_files`, which were found in `input_paths`."""
        from point_jax.store.loading import load_ranker  # late, as it imports JAX

        _reject_unused_flags(self.model, self.boxes, self.person_classes, self.config)
        dependency_files = [paths.parse_path(self.detector)] if self.detector else []
        annotations = None
        if self.boxes:
            file = paths.parse_path(self.boxes)
            annotations = AnnotationDetector(
                file, self.person_classes, media_files, input_paths, self.min_confidence
            )
            media_files = annotations.media_files
            dependency_files += annotations.annotation_files
        video_flags = (self.fps, self.refresh, self.motion, self.speaker_weights)
        if set(video_flags) != {None} and not any(map(paths.is_video, media_files)):
            raise UserError(
                "--fps, --refresh, --motion and --speaker_weights would do nothing without a video."
            )
        detectors = DetectorFactory([self.detector] if self.detector else [], self.min_confidence)
        model = self.model or _choose_shipped_model(annotations, detectors)
        ranker = load_ranker(model, self.config, dtype=self.dtype, detectors=detectors)
        detector = _choose_detector(ranker, annotations, self.detector)
        options = ranker.resolve_video_options(*video_flags)
        return RankingPipeline(
            Path(model).name, ranker, detector, options, media_files, dependency_files
        )


def _reject_unused_flags(
    model: str | None, boxes: str | None, classes: Sequence[str], config: str | None
) -> None:
    from point_jax.store.loading import has_custom_modules  # late, as it imports JAX

    if classes and not boxes:
        raise UserError("--person_classes would do nothing, as there are no --boxes; remove it.")
    if config and not (model and has_custom_modules(model)):
        raise UserError("--config would do nothing, as the model has no custom modules; remove it.")


def _choose_shipped_model(
    annotations: AnnotationDetector | None, detectors: DetectorFactory
) -> str:
    """Returns the shipped model that fits the boxes, or else the detector."""
    kind = detectors.default_box_kind
    if annotations:
        kind = resolve_box_kind([annotations.finds], annotations.box_sizes)
    reason = f", as {annotations.origin} seems to have {kind} boxes" if annotations else ""
    _LOGGER.info(f"Ranking with --model={shipped.NAMES[kind]}{reason}.")
    return str(shipped.get_model_directory(kind))


def _choose_detector(
    ranker: Ranker, annotations: AnnotationDetector | None, detector: str | None
) -> Detector:
    """Returns `annotations` if given, and otherwise the detector for the ranker's box kind."""
    if annotations is None:
        return ranker.detectors.get_detector_for_ranker(ranker.box_kind)
    if detector and not ranker.detects:
        raise UserError("--boxes and --detector both specify the source of the boxes; give one.")
    kind = ranker.box_kind and annotations.finds
    if kind and kind != ranker.box_kind:
        _LOGGER.warning(
            f"The model was trained on {ranker.box_kind} boxes, and those of "
            f"{annotations.origin} look like {kind} boxes. If they are, its scores mean little."
        )
    return annotations


def define_ranking_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags that select a model, a detector, and the options for videos."""
    group: dict[str, Any] = {"flag_values": flag_values, "module_name": "The model and its people"}
    flags.DEFINE_string(
        "model",
        None,
        f"{runner.MODEL_HELP} The default is bodies, or faces for face boxes.",
        **group,
    )
    flags.DEFINE_string(
        "boxes",
        None,
        "The people's boxes: a CSV; for images, also a COCO, YOLO, VOC or FiftyOne export; for one "
        "video, also a MOT file. By default, they are detected.",
        **group,
    )
    flags.DEFINE_list("person_classes", [], "The classes of --boxes that are people.", **group)
    flags.DEFINE_string("detector", None, runner.DETECTOR_HELP, **group)
    flags.DEFINE_float(
        "min_confidence",
        None,
        "Boxes of a lower confidence are excluded. By default, each detector has its own "
        "threshold, and a file's boxes have none.",
        0,
        1,
        **group,
    )
    flags.DEFINE_string("config", None, runner.CONFIG_HELP, **group)
    define_dtype_flag(flag_values)

    group["module_name"] = "Videos"
    flags.DEFINE_float(
        "fps", None, "The number of frames ranked per second; 5 by default.", **group
    )
    flags.DEFINE_float(
        "refresh",
        None,
        "The seconds between runs of the model; by default 2 for a shipped "
        "model, and 0 for any other.",
        **group,
    )
    flags.DEFINE_float(
        "motion", None, "The weight of motion relative to the model's score; 1 by default.", **group
    )
    flags.DEFINE_string(
        "speaker_weights",
        None,
        "A local copy of the speaker detector's weights, which are otherwise downloaded.",
        **group,
    )


def define_dtype_flag(flag_values: flags.FlagValues) -> None:
    command_group = next(iter(flag_values.flags_by_module_dict()))  # for --help
    flags.DEFINE_enum(
        "dtype",
        "auto",
        ["auto", "float32", "bfloat16"],
        "The precision of the model's features. With auto, it depends on the model and the device.",
        flag_values,
        module_name=command_group,
    )
