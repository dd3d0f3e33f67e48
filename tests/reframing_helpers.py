"""Runs `reframe` on synthetic videos, and inspects its outputs."""

import csv
import itertools
from pathlib import Path

import numpy as np
from video_files import (
    MODEL_OPTIONS,
    draw_conversation,
    find_faces,
    make_timestamps,
    write_video,
)

from data_pipelines.video import decoding
from point_jax.reframing import reframe_video

HEADER = "time,pane,left,top,right,bottom,cut\n"


def run_reframe(video="v.mp4", **options):
    """Returns the output's frames."""
    model_options = {} if {"predictions", "trajectory"} & options.keys() else MODEL_OPTIONS
    reframe_video(video, Path("out.mp4"), overwrite=True, **model_options, **options)
    return list(decoding.read_frames(Path("out.mp4")))


def list_changes(frames):
    """Returns each time at which the visible faces change, with their names."""
    runs = itertools.groupby(frames, lambda frame: " ".join(find_faces(frame.pixels)))
    return [(round(next(run).time, 2), names) for names, run in runs]


def read_rows(name):
    with open(name) as stream:
        return [[float(cell) for cell in row] for row in list(csv.reader(stream))[1:]]


def assert_same_frames(actual, expected):
    np.testing.assert_array_equal(
        [frame.pixels for frame in actual], [frame.pixels for frame in expected]
    )


def write_conversation(seconds=6):
    return write_video(Path("v.mp4"), draw_conversation, make_timestamps(seconds))
