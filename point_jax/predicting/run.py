"""Runs the `predict` command, in one process or several."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from data_pipelines.boxes import Boxes, BoxKind, get_box_sizes
from data_pipelines.datasets.synthetic import SYNTHETIC_MODEL_WARNING
from data_pipelines.errors import PhotoError, UserError
from data_pipelines.formats.box_kinds import resolve_box_kind
from data_pipelines.records import Record
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_json
from data_pipelines.utils.progress import create_progress_bar
from point_jax.cli.ranking_flags import RankingFlags
from point_jax.cropping.subjects import compute_focal_point
from point_jax.detectors.annotations import AnnotationDetector, make_empty_record
from point_jax.detectors.base import Detector
from point_jax.predicting import sinks
from point_jax.predicting.discovery import (
    find_common_directory,
    find_media_files,
    parse_shard,
    select_shard,
)
from point_jax.predicting.journal import ALL_FILES_SHARD, Journal
from point_jax.predicting.outputs.base import OUTPUTS, Job, Output, Results, Shard
from point_jax.predicting.overrides import Overrides, remove_override
from point_jax.predicting.pipeline import predict_images
from point_jax.predicting.resuming import ResumeState, resume_journal
from point_jax.predicting.schema import (
    ImagePrediction,
    Prediction,
    RankingFields,
    get_boxes,
    get_subjects,
)
from point_jax.predicting.summary import Summary
from point_jax.predicting.video_predictor import VideoPredictor
from point_jax.rankers.base import Ranker
from point_jax.runtime import devices, distributed

_LOGGER = logging.getLogger(__name__)

_GATHER_BATCH_SIZE = 64  # predictions that each process sends to the leader at once


def predict(
    inputs: Sequence[str],
    *,
    output: str | None = None,
    overwrite: bool = False,
    shard: str = ALL_FILES_SHARD,
    overrides: str | None = None,
    **flags: Any,
) -> Summary:
    """Runs the `predict` command. The arguments are its flags.

    Args:
        inputs: The images, videos and directories to rank.
        flags: Those of `RankingFlags`, and a path for each further output, such as `report`, with
            its options.
    """
    ranking_names = {field.name for field in dataclasses.fields(RankingFlags)}
    ranking_flags = RankingFlags(**{name: flags.pop(name) for name in ranking_names & flags.keys()})
    with contextlib.ExitStack() as stack:
        with distributed.synchronize_errors():
            outputs = _create_outputs(flags)
            run = _Run(inputs, output, overwrite, shard, overrides, ranking_flags, outputs)
            resume_state = run.start_outputs(stack) if distributed.is_leader() else None
        run.rank_files(distributed.all_gather(resume_state)[0])
        if distributed.is_leader():
            run.finish_outputs()
    return run.summary


class _Run:
    """One invocation. The constructor validates the flags and loads the model, without writing."""

    def __init__(
        self,
        inputs: Sequence[str],
        output: str | None,
        overwrite: bool,
        shard: str,
        overrides: str | None,
        flags: RankingFlags,
        outputs: Sequence[Output],
    ) -> None:
        if not (output or outputs):
            raise UserError("This command needs --report=DIR, --crops=DIR or --output=FILE.")
        named_sink = sinks.create_sink(output, overwrite) if output else None
        shard_index, shard_count = parse_shard(shard)
        input_paths = [paths.parse_path(path) for path in inputs]
        media_files, self._directory_errors = find_media_files(input_paths)
        if not media_files and (inputs or not flags.boxes):
            message = f"There are no images or videos in {', '.join(inputs) or 'the command'}."
            raise UserError(next(iter(self._directory_errors), message))

        pipeline = flags.build_pipeline(media_files, input_paths)
        self._model_name, ranker, detector, options, media_files, dependency_files = pipeline
        self._overrides = Overrides(paths.parse_path(overrides), media_files) if overrides else None
        if self._overrides:
            dependency_files = [*dependency_files, self._overrides.file]
        elif isinstance(detector, AnnotationDetector) and detector.has_labels:
            _LOGGER.info(
                f"--boxes reads only the boxes of {detector.origin}. To rank its important people "
                "first in images, also pass it as --overrides."
            )
        output_paths = [item.path for item in outputs]
        command = [Path.cwd(), *output_paths, detector.origin, ranker.fingerprint]
        sink = named_sink or sinks.create_cache_sink([*command, shard], overwrite)
        sink.check_not_input([*media_files, *dependency_files])
        journal = Journal(
            sink.journal_file,
            sink.file,
            ranker.fingerprint,
            detector.origin,
            shard,
            sink.discards_journal,
        )

        self.summary = Summary()
        self._ranker, self._detector = ranker, detector
        self._sink, self._journal = sink, journal
        self._media_files = select_shard(media_files, shard_index, shard_count)
        self._video_predictor = VideoPredictor(ranker, detector, options, journal)
        self._outputs = outputs if distributed.is_leader() else []
        self._notes = [SYNTHETIC_MODEL_WARNING] if ranker.is_synthetic else []
        requested = sorted(
            map(paths.canonicalize_path, input_paths or [paths.parse_path(flags.boxes or "")])
        )
        job_id = hash_json([journal.origin_digest, requested, shard_count])
        this_shard = Shard(shard_index, shard_count, job_id)
        root = find_common_directory(input_paths or list(media_files), media_files)
        self._job = _create_job(this_shard, overwrite, root, ranker, detector, self.summary)

    def start_outputs(self, stack: contextlib.ExitStack) -> ResumeState:
        """Locks and initializes the outputs, and returns the progress of earlier runs."""
        stack.enter_context(self._sink.acquire_lock())
        for output in self._outputs:
            output.start_job(self._job)
        self._sink.start_run()
        get_options_digest = self._video_predictor.get_options_digest
        return resume_journal(
            self._journal, self._media_files, self._detector, self._add_fields, get_options_digest
        )

    def rank_files(self, resume_state: ResumeState) -> None:
        """Ranks the remaining files, together with any other processes."""
        if self._ranker.uses_devices:
            _LOGGER.info(devices.describe_devices())
        for note in self._notes:
            _LOGGER.info(f"Note: {note}")
        completed, partial_counts = resume_state
        self.summary.count_resumed(completed, self._directory_errors)
        remaining = [
            path for path in self._media_files if paths.canonicalize_path(path) not in completed
        ]
        image_files = [path for path in remaining if not paths.is_video(path)]
        video_files = [path for path in remaining if paths.is_video(path)]
        local_images = _select_local_files(image_files)
        local_predictions = itertools.chain(
            predict_images(
                local_images, self._detector, self._ranker, self._journal, self._outputs
            ),
            _predict_local_videos(video_files, partial_counts, self._video_predictor),
        )
        frame_count = self._video_predictor.options.fps * _sum_durations(video_files)
        expected_count = len(image_files) + round(frame_count) - sum(partial_counts.values())
        predictions = _gather_predictions(local_predictions)
        for prediction in create_progress_bar("Ranking", expected_count, predictions):
            if distributed.is_leader():
                stored = self._journal.append_prediction(self._add_fields(prediction))
                self._sink.add_prediction(stored)
            self.summary.count_prediction(prediction)

    def finish_outputs(self) -> None:
        self._sink.finish_run(self._journal)
        read_results = functools.partial(self._journal.read_results_for, self._media_files)
        results = Results(
            read_results, len(self._media_files), self._model_name, self._notes, self._job.shard
        )
        for output in self._outputs:
            output.write(results)

    def _add_fields(self, prediction: Prediction) -> Prediction:
        if "error" not in prediction and "frame" not in prediction:
            self._update_main_people(prediction)
            for output in self._outputs:
                prediction = output.add_fields(prediction)
        return prediction

    def _update_main_people(self, prediction: ImagePrediction) -> None:
        """Replaces any earlier override with this command's, and updates the focal point."""
        if "focal_point" in prediction and not (self._overrides or "overridden" in prediction):
            return
        remove_override(prediction)
        box_kind = self._job.get_box_kind(get_boxes(prediction))
        if self._overrides:
            try:
                path = self._journal.resolve_path(prediction)
                self._overrides.apply_labels(path, prediction, box_kind)
            except PhotoError as error:
                self._job.report_failure(str(error))
        size = (prediction["width"], prediction["height"])
        prediction["focal_point"] = [*compute_focal_point(size, get_subjects(prediction, box_kind))]


def _create_outputs(flags: Mapping[str, str | None]) -> list[Output]:
    values = {name: value for name, value in flags.items() if value is not None}
    outputs = []
    output_classes = OUTPUTS.load_all()
    used_options = {
        option
        for name in output_classes
        if values.get(name)
        for option in output_classes[name].options
    }
    for name, output_class in output_classes.items():
        options = {option: values[option] for option in output_class.options if option in values}
        if values.get(name):
            path = files.resolve_local_output_path(values[name], name)
            outputs.append(output_class(path, **options))
        elif unused_options := options.keys() - used_options:
            raise UserError(f"--{min(unused_options)} would do nothing without --{name}=DIR.")
    for first, second in itertools.permutations(outputs, 2):
        if second.owns_directory and first.path.resolve().is_relative_to(second.path.resolve()):
            raise UserError(f"Two outputs would share {second.path}; give each its own directory.")
    return outputs


def _create_job(
    shard: Shard, overwrite: bool, root: Path, ranker: Ranker, detector: Detector, summary: Summary
) -> Job:
    def get_box_kind(boxes: Boxes) -> BoxKind:
        return resolve_box_kind([detector.finds, ranker.box_kind], get_box_sizes(boxes))

    def get_record(path: Path, prediction: RankingFields) -> Record:
        size = (prediction["width"], prediction["height"])
        return detector.get_known_record(path, size) or make_empty_record(path)

    get_name = functools.partial(paths.get_relative_name, root)
    return Job(shard, overwrite, get_box_kind, get_name, get_record, summary.count_failure)


def _sum_durations(video_files: Sequence[Path]) -> float:
    if not video_files:
        return 0
    from data_pipelines.video import decoding  # late, as images do not need PyAV

    return sum(map(decoding.read_duration, video_files))


def _select_local_files(media_files: Sequence[Path]) -> Sequence[Path]:
    return media_files[distributed.get_process_index() :: distributed.get_process_count()]


def _predict_local_videos(
    video_files: Sequence[Path], partial_counts: Mapping[str, int], predictor: VideoPredictor
) -> Iterator[Prediction]:
    """The leader resumes the unfinished videos, as only it has their predictions."""
    keys = {file: paths.canonicalize_path(file) for file in video_files}
    unstarted = [file for file in keys if keys[file] not in partial_counts]
    unfinished = [file for file in keys if keys[file] in partial_counts and distributed.is_leader()]
    for file in [*unfinished, *_select_local_files(unstarted)]:
        yield from predictor.predict_frames(file, partial_counts.get(keys[file], 0))


def _gather_predictions(local_predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    size = _GATHER_BATCH_SIZE if distributed.get_process_count() > 1 else 1
    while any(
        by_process := distributed.all_gather(list(itertools.islice(local_predictions, size)))
    ):
        for interleaved in itertools.zip_longest(*by_process):
            yield from filter(None, interleaved)
