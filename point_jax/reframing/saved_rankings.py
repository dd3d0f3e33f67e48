"""Restores a video's rankings from the JSON lines that `predict` wrote."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from data_pipelines.errors import UserError
from data_pipelines.utils import paths
from data_pipelines.video import decoding
from point_jax.predicting import journal, schema
from point_jax.predicting.schema import FramePrediction
from point_jax.results import FrameRanking
from point_jax.video import shots
from point_jax.video.shots import Sample

_TIME_TOLERANCE = 1e-3
_HINT = "Run predict on the video again, with --output=FILE.jsonl."


def read_rankings(
    file: Path, video: Path, on_sample: Callable[[Sample], None]
) -> Iterator[FrameRanking]:
    """Yields the rankings of `video` in `file`. It decodes the video to find its cuts and bars."""
    try:
        rankings = {line["frame"]: _to_ranking(line) for line in _select_lines(file, video)}
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{file} has a line that predict did not write. {_HINT}") from None
    for sample in shots.sample_frames(decoding.read_frames(video), math.inf, rankings):
        ranking = rankings.pop(sample.frame.index)
        is_same_frame = abs(ranking.time - sample.frame.time) < _TIME_TOLERANCE
        if not (is_same_frame and ranking.size == sample.frame.size):
            raise UserError(f"The frames in {file} are not those of {video}. {_HINT}")
        on_sample(sample)
        yield dataclasses.replace(ranking, shot=sample.shot, shot_start=sample.shot_start)
    if rankings:
        raise UserError(f"{file} has frames past the end of {video}. {_HINT}")


def _select_lines(file: Path, video: Path) -> list[FramePrediction]:
    """Returns the lines of a file with the size of `video`, and its path, name or timestamp."""
    if not file.is_file():
        raise UserError(f"--predictions is {file}, which is not a file; check the path.")
    size, signature = str(video.stat().st_size), paths.get_file_signature(video)
    by_path: dict[str, list[Any]] = {}
    for line in journal.read_predictions(file, _HINT):
        if "frame" in line and str(line.get("file") or size).partition(" ")[0] == size:
            by_path.setdefault(line["image"], []).append(line)
    directory, key = journal.read_base_directory(file), paths.canonicalize_path(video)
    matches = itertools.chain(
        (name for name in by_path if paths.canonicalize_path(directory / name) == key),
        (name for name in by_path if Path(name).name == video.name),
        (name for name in by_path if by_path[name][0].get("file") == signature),  # it was renamed
    )
    lines = by_path.get(next(matches, ""))
    if not lines:
        raise UserError(f"{file} has no frames of {video} as it is now. {_HINT}")
    if not any(line.get("last") for line in lines):
        raise UserError(f"{file} has only the start of {video}. {_HINT}")
    return cast(list[FramePrediction], lines)


def _to_ranking(line: FramePrediction) -> FrameRanking:
    boxes, faces, count = schema.get_boxes(line), schema.get_faces(line), len(line["people"])
    for array in (boxes, boxes if faces is None else faces):
        if array.shape != (count, 4) or not np.isfinite(array).all():
            raise ValueError
    return FrameRanking(
        boxes,
        schema.get_person_values(line, "score"),
        -schema.get_person_values(line, "rank"),
        (line["width"], line["height"]),
        faces=faces,  # only bodies lack them
        frame=line["frame"],
        time=float(line["time"]),
        shot=line["shot"],
        shot_start=0,
        ids=[str(person["id"]) for person in line["people"]],
        still_scores=schema.get_person_values(line, "still_score"),
        motions=np.zeros(count),
        speaking=schema.get_person_values(line, "speaking"),
    )
