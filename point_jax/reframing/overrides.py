"""Applies a user's choice of the track to follow to the ranked frames."""

import bisect
import itertools
import re
from collections.abc import Sequence

from data_pipelines.errors import UserError
from point_jax.reframing.subjects import FrameFaces, estimate_end_time
from point_jax.reframing.tables import Override
from point_jax.video.tracker import MAX_OCCLUSION_SECONDS

_MAX_LISTED_IDS = 10
_MAX_ABSENCE_SECONDS = MAX_OCCLUSION_SECONDS + 1e-3


def apply_overrides(
    frames: Sequence[FrameFaces], overrides: Sequence[Override]
) -> list[FrameFaces]:
    """Returns `frames` with `override` set, and with a frame at each override's start and end.

    Raises:
        UserError: An override's track is not in view during it.
    """
    result, end_time = list(frames), estimate_end_time(frames)
    known_ids = {track_id for frame in frames for track_id in frame.faces}
    for override in overrides:
        track_id = override.track_id
        if track_id not in known_ids:  # as the report shows it, or as a spreadsheet saves it
            track_id = re.sub(r"(?i)^id +|[.,]0+$", "", track_id)
        if override.start > frames[-1].time:
            raise UserError(
                f"{override.location}: start is {override.start:g} s, after the last ranked frame "
                f"at {frames[-1].time:g} s. Write times in seconds."
            )
        start, stop = (_insert_frame_at(result, time) for time in (override.start, override.end))
        span = result[start:stop]
        _check_visible(span, track_id, override, end_time)
        shot_starts = {frame.shot_start for frame in span if track_id in frame.faces}
        result[start:stop] = [
            frame._replace(override=track_id) if frame.shot_start in shot_starts else frame
            for frame in span
        ]
    return result


def _insert_frame_at(frames: list[FrameFaces], time: float) -> int:
    """Returns the index of the frame at `time`, which it inserts between two if necessary."""
    index = bisect.bisect_left(frames, time, key=lambda frame: frame.time)
    if 0 < index < len(frames) and frames[index].time > time:
        before, after = frames[index - 1], frames[index]
        if before.shot_start < after.shot_start < time:  # the shot needs a frame before `time`
            frames.insert(index, before := after._replace(time=after.shot_start))
            index += 1
        nearest = after if after.shot_start == time else before
        frames.insert(index, nearest._replace(time=time, override=None))
    return index


def _check_visible(
    span: Sequence[FrameFaces], track_id: str, override: Override, end_time: float
) -> None:
    """Raises `UserError` if the track is absent throughout, or for longer than an occlusion."""
    absences = [
        list(run)
        for is_visible, run in itertools.groupby(span, lambda frame: track_id in frame.faces)
        if not is_visible
    ]
    times = [*(frame.time for frame in span), min(override.end, end_time)]
    for run in absences if span else [[]]:
        next_index = bisect.bisect_right(times, run[-1].time) if run else 0
        if len(run) == len(span) or times[next_index] - run[0].time > _MAX_ABSENCE_SECONDS:
            start, end = (run[0].time, times[next_index]) if len(run) < len(span) else override[:2]
            visible = list(dict.fromkeys(other_id for frame in run for other_id in frame.faces))
            raise UserError(
                f"{override.location}: id {track_id} is not in view from {start:g} to {end:g} s. "
                f"The ids in view then are: {', '.join(visible[:_MAX_LISTED_IDS]) or 'none'}. "
                "The report and --annotate show them."
            )
