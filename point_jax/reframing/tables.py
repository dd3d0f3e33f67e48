"""Reads and writes the CSV files of `reframe`: trajectories, and overrides of the subject."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import UserError
from data_pipelines.formats import spreadsheet
from data_pipelines.utils import files
from point_jax.reframing.trajectory import Keyframe, Trajectory

_SIDES = ("left", "top", "right", "bottom")
_TRAJECTORY_COLUMNS = ("time", "pane", *_SIDES, "cut")
_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_MAX_FILE_BYTES = 2**26
_MIN_WINDOW_SIDE = 2


class Override(NamedTuple):
    """Follows the track `track_id` from `start` to `end`. `location` names its file and row."""

    start: float
    end: float
    track_id: str
    location: str


def write_trajectory(file: Path, trajectory: Trajectory) -> None:
    rows = [
        (keyframe.time, pane, *(keyframe.box or (0, 0, 0, 0)), int(keyframe.is_cut))
        for pane, keyframes in enumerate((trajectory.upper, trajectory.lower))
        for keyframe in keyframes
    ]
    rows.sort(key=lambda row: row[:2])
    lines = (",".join(map(str, row)) for row in (_TRAJECTORY_COLUMNS, *rows))
    files.write_text(file, "".join(f"{line}\n" for line in lines))


def read_trajectory(file: Path, frame_size: tuple[int, int]) -> Trajectory:
    """Returns the keyframes in `file`, whose windows must lie within `frame_size`."""
    table = _read_table(file, "trajectory", _TRAJECTORY_COLUMNS)
    decimal_mark = table.infer_decimal_mark(("time", *_SIDES))
    panes: tuple[dict[float, Keyframe], ...] = ({}, {})
    for number, row in table.rows:
        with _translate_errors(f"{file}, row {number}"):
            pane = spreadsheet.parse_number(row.get("pane", ""), "pane", decimal_mark)
            if pane not in (0, 1):
                raise ValueError("pane must be 0, or 1 for the lower half of a split")
            time = _parse_time(row, "time", decimal_mark)
            if time in panes[int(pane)]:
                raise ValueError(f"pane {pane:g} has another row at {time:g} s; keep one")
            box = [spreadsheet.parse_number(row.get(key, ""), key, decimal_mark) for key in _SIDES]
            is_end = pane == 1 and all(value == 0 or math.isnan(value) for value in box)
            is_cut = spreadsheet.parse_boolean(row.get("cut", ""), "cut")
            window = None if is_end else _validate_window(box, frame_size)
            panes[int(pane)][time] = Keyframe(time, window, is_cut)
    if not panes[0]:
        raise UserError(f"{file} has no row of pane 0; write one with --trajectory_output.")
    return Trajectory(*([pane[time] for time in sorted(pane)] for pane in panes))


def read_overrides(file: Path) -> list[Override]:
    """Returns the rows of `file` in time order. Those of different ids must not overlap."""
    table = _read_table(file, "overrides", ("start", "end", "id"))
    decimal_mark = table.infer_decimal_mark(("start", "end"))
    overrides = []
    for number, row in table.rows:
        location = f"{file}, row {number}"
        with _translate_errors(location):
            start, end = (_parse_time(row, column, decimal_mark) for column in ("start", "end"))
            if end <= start:
                raise ValueError(f"end is {end:g}, which is not after start; correct one of them")
            if not row.get("id"):
                raise ValueError("id is empty; write the id that the report or --annotate shows")
            overrides.append(Override(start, end, spreadsheet.unescape_cell(row["id"]), location))
    if not overrides:
        raise UserError(f"{file} has no rows; add one, or leave out --overrides.")
    overrides.sort()
    for first, second in itertools.pairwise(overrides):
        if second.start < first.end:
            raise UserError(
                f"{second.location}: it starts at {second.start:g} s, before another row ends at "
                f"{first.end:g} s. Remove the overlap."
            )
    return overrides


def _read_table(file: Path, flag: str, columns: tuple[str, ...]) -> spreadsheet.Table:
    if not file.is_file():
        raise UserError(f"--{flag} is {file}, which is not a file; check the path.")
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"--{flag} is {file}, which is over 64 MiB; check the path.")
    return spreadsheet.read_table(file, columns)


@contextlib.contextmanager
def _translate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"{location}: {error}.") from None


def _parse_time(row: dict[str, str], column: str, decimal_mark: str) -> float:
    """Parses seconds, or a time such as 1:05.2 as the report shows it."""
    cell = row.get(column, "")
    if match := _CLOCK_TIME.fullmatch(cell):
        hours, minutes, seconds = match.groups("0")
        return 3600 * float(hours) + 60 * float(minutes) + float(seconds.replace(",", "."))
    time = spreadsheet.parse_number(cell, column, decimal_mark)
    if not 0 <= time < math.inf:
        raise ValueError(f"{column} is {cell!r}; write the seconds since the first frame")
    return time


def _validate_window(
    box: list[float], frame_size: tuple[int, int]
) -> tuple[float, float, float, float]:
    (left, top, right, bottom), (width, height) = box, frame_size
    is_valid = (
        0 <= left <= right - _MIN_WINDOW_SIDE <= width - _MIN_WINDOW_SIDE
        and 0 <= top <= bottom - _MIN_WINDOW_SIDE <= height - _MIN_WINDOW_SIDE
    )
    if not is_valid:
        raise ValueError(
            f"the window is {', '.join(f'{value:g}' for value in box)}; write the left, top, right "
            f"and bottom of a box inside the video's {width}×{height} pixels"
        )
    return left, top, right, bottom
