"""Ranks a video, plans its crop windows, and writes it cropped or annotated."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_json
from data_pipelines.utils.progress import report_video_progress
from data_pipelines.video import decoding
from data_pipelines.video.frame import Frame
from point_jax.cli.ranking_flags import RankingFlags
from point_jax.cropping.specs import Aspect, Size
from point_jax.detectors.annotations import AnnotationDetector
from point_jax.reframing import encoder, rendering, saved_rankings, tables
from point_jax.reframing.audio import plan_audio
from point_jax.reframing.options import ReframeOptions
from point_jax.reframing.overrides import apply_overrides
from point_jax.reframing.planning import plan_trajectory
from point_jax.reframing.regions import RegionFinder
from point_jax.reframing.subjects import extract_faces
from point_jax.reframing.trajectory import DEFAULT_RATIO, Keyframe, Trajectory, fit_even_size
from point_jax.results import FrameRanking
from point_jax.runtime import cache_directory

_LOGGER = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def reframe_video(
    video: PathLike,
    output: PathLike | None = None,
    *,
    aspect: Aspect | None = None,
    size: Size | None = None,
    crf: float | None = None,
    layout: str | None = None,
    overrides: PathLike | None = None,
    predictions: PathLike | None = None,
    trajectory: PathLike | None = None,
    trajectory_output: PathLike | None = None,
    annotate: bool = False,
    overwrite: bool = False,
    **ranking_flags: Any,
) -> None:
    """Crops a video to its speaker or main person, as the `reframe` command does.

    Args:
        video: The video to read.
        output: The video to write: .mp4, .m4v, .mov or .mkv.
        aspect: The output's aspect ratio. The default is 9:16, or that of `size` or `trajectory`.
        size: The output's size in pixels. By default, it has the source's resolution.
        crf: The encoder's constant rate factor, from 0 to 51. Lower is better; the default is 20.
        layout: `"single"`, the default, or `"split"` to stack the two main people.
        overrides: A CSV of `start,end,id`, which sets the track to follow.
        predictions: The JSON lines that `predict` wrote for the video, so that no model runs.
        trajectory: A CSV of crop windows to render, so that no model runs.
        trajectory_output: The CSV to write the crop windows to. With it, `output` is optional.
        annotate: Whether to keep the full frame, and draw each person's rank and id on it.
        overwrite: Whether to replace existing outputs.
        ranking_flags: The command's other flags by name, such as `model`, `boxes` and `fps`.

    Raises:
        UserError: An argument or a file cannot be used.
    """
    options = ReframeOptions(
        video=paths.parse_path(video),
        output=_resolve_output(output, "output"),
        aspect=aspect,
        size=size,
        crf=crf,
        layout=layout,
        overrides=_parse_input(overrides),
        predictions=_parse_input(predictions),
        trajectory=_parse_input(trajectory),
        trajectory_output=_resolve_output(trajectory_output, "trajectory_output"),
        annotate=annotate,
        overwrite=overwrite,
    )
    flags = RankingFlags(
        **{
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in ranking_flags.items()
        }
    )
    _warn_unused_flags(options, flags)
    first_frame = next(decoding.read_frames(options.video))
    with contextlib.ExitStack() as stack:
        for file in filter(None, (options.output, options.trajectory_output)):
            lock_name = hash_json(paths.canonicalize_path(file))
            lock = cache_directory.prune_cache_directory("locks") / lock_name
            stack.enter_context(files.acquire_lock(lock, file))
        _Reframer(options, flags, first_frame).write_outputs()


def _parse_input(file: PathLike | None) -> Path | None:
    return None if file is None else paths.parse_path(file)


def _resolve_output(file: PathLike | None, flag: str) -> Path | None:
    return files.resolve_local_output_path(os.fspath(file), flag) if file else None


def _warn_unused_flags(options: ReframeOptions, flags: RankingFlags) -> None:
    source = "trajectory" if options.trajectory else options.predictions and "predictions"
    defaults = RankingFlags()
    for name, value in dataclasses.asdict(flags).items():
        if source and value not in (getattr(defaults, name), []):
            _LOGGER.warning(f"--{name} has no effect, as no model runs with --{source}.")


class _Reframer:
    """One invocation. Every input that can be checked is checked before a model runs."""

    def __init__(self, options: ReframeOptions, flags: RankingFlags, first_frame: Frame) -> None:
        self._options, self._flags, self._first_frame = options, flags, first_frame
        self._regions = RegionFinder(first_frame.size)
        self._overrides = tables.read_overrides(options.overrides) if options.overrides else []
        self._input_trajectory = options.trajectory and self._read_trajectory()
        spec = options.crop_spec
        self._size = spec and spec.size
        self._ratio = spec.ratio if spec else DEFAULT_RATIO
        if self._input_trajectory and not spec:
            self._ratio = self._input_trajectory.infer_ratio(first_frame.size)

    def write_outputs(self) -> None:
        options, first_frame = self._options, self._first_frame
        if options.output:
            target = encoder.Target(options.output, plan_audio(options.video), options.crf)
            encoder.check_writable(first_frame, target, self._create_test_renderer())
        if options.annotate:
            renderer = rendering.create_annotation_renderer(list(self._rank_frames()), first_frame)
        else:
            trajectory = self._input_trajectory or self._plan_trajectory()
            if options.trajectory_output:
                tables.write_trajectory(options.trajectory_output, trajectory)
            size = self._size or trajectory.choose_size(first_frame.size, self._ratio)
            scale = trajectory.compute_max_scale(size)
            if options.output and scale > 1.01:
                _LOGGER.info(
                    f"The video is enlarged up to {scale:.2f} times, to {size[0]}×{size[1]}."
                )
            renderer = rendering.create_crop_renderer(trajectory, first_frame, size)
        if options.output:
            encoder.write_video(first_frame, target, renderer)

    def _read_trajectory(self) -> Trajectory:
        file, layout = self._options.trajectory, self._options.layout
        assert file
        trajectory = tables.read_trajectory(file, self._first_frame.size)
        if layout and (layout == "split") != bool(trajectory.lower):
            raise UserError(f"The panes in {file} set the layout; leave out --layout={layout}.")
        return trajectory

    def _create_test_renderer(self) -> encoder.Renderer:
        first_frame = self._first_frame
        if self._options.annotate:
            return rendering.create_annotation_renderer([], first_frame)
        full_frame = Trajectory([Keyframe(0, (0, 0, *first_frame.size), True)])
        size = self._size or fit_even_size(first_frame.size, self._ratio)
        return rendering.create_crop_renderer(full_frame, first_frame, size)

    def _plan_trajectory(self) -> Trajectory:
        frames = [extract_faces(ranking, self._first_frame.size) for ranking in self._rank_frames()]
        if not frames:
            raise UserError(
                f"{self._flags.boxes} has no boxes for {self._options.video}; add them."
            )
        if not any(frame.faces for frame in frames):
            _LOGGER.info(f"Nobody was found in {self._options.video}.")
        frames = apply_overrides(frames, self._overrides)
        regions = self._regions.list_regions(frames)
        is_split = self._options.layout == "split"
        return plan_trajectory(frames, regions, self._ratio, "split" if is_split else "single")

    def _rank_frames(self) -> Iterator[FrameRanking]:
        video, file = self._options.video, self._options.predictions
        if file:
            label, rankings = (
                "Reading",
                saved_rankings.read_rankings(file, video, self._regions.add_sample),
            )
        else:
            label, rankings = "Ranking", self._run_pipeline()
        return report_video_progress(label, decoding.read_duration(video), rankings)

    def _run_pipeline(self) -> Iterator[FrameRanking]:
        video = self._options.video
        pipeline = self._flags.build_pipeline({video: video.name}, [video])
        self._options.check_not_input(*pipeline.dependency_files)
        if isinstance(pipeline.detector, AnnotationDetector) and pipeline.detector.has_labels:
            _LOGGER.warning(
                f"--boxes reads only the boxes of {pipeline.detector.origin}, and not who is "
                "important. To choose whom to follow, use --overrides."
            )
        video_pipeline = pipeline.ranker.create_video_pipeline(
            video, pipeline.detector, pipeline.video_options
        )
        return (
            ranking for _, ranking in video_pipeline.rank_frames(on_sample=self._regions.add_sample)
        )
