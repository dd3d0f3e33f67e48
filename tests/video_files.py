"""Synthetic videos of colored faces, at most one of which is speaking, and a detector for them."""

import dataclasses
from fractions import Fraction

import av
import cv2
import numpy as np

from data_pipelines import images
from point_jax.detectors.base import Detector
from point_jax.video import speaker

MODEL_OPTIONS = {"model": "max_scale", "detector": "by_color"}
FRAME_SIZE = (320, 180)
FACE_COLORS = {"red": (230, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 230)}


def draw_frame(time, face_lefts, speaker_name=None, background=128, size=FRAME_SIZE):
    """Draws faces 40 pixels wide. `face_lefts` maps each color name to its left coordinate."""
    pixels = np.full((*size[::-1], 3), background, np.uint8)
    for name, left in face_lefts.items():
        left = round(left)
        pixels[60:110, left : left + 40] = FACE_COLORS[name]
        pixels[72:78, left + 8 : left + 14] = pixels[72:78, left + 26 : left + 32] = 0
        mouth_height = 2 + round(9 * (time * 2.7 % 1)) if name == speaker_name else 2
        pixels[95 : 95 + mouth_height, left + 10 : left + 30] = 0
    return pixels


def find_faces(pixels):
    """Returns the box of each face in `pixels`, keyed by color name."""
    boxes = {}
    for name, color in FACE_COLORS.items():
        mask = (np.abs(np.int16(pixels) - color).max(axis=-1) < 45).astype(np.uint8)
        left, top, width, height = cv2.boundingRect(cv2.medianBlur(mask, 5))
        if width * height > 200:
            boxes[name] = [left, top, left + width, top + height]
    return boxes


class ColorDetector(Detector):
    finds = "face"
    call_count = 0

    def __call__(self, record):
        ColorDetector.call_count += 1
        boxes = np.reshape(list(find_faces(images.decode_image(record)).values()), (-1, 4))
        return dataclasses.replace(record, boxes=boxes.astype(float))


@dataclasses.dataclass
class FakeSpeakerDetector:
    """Recognizes each face by its gray level. `get_speaker(time)` names who speaks, or None."""

    get_speaker: object
    call_count: int = 0
    fingerprint: str = "fake"

    def install(self, monkeypatch):
        monkeypatch.setattr(speaker, "load_default_detector", lambda: self)
        return self

    def detect_speech(self, soundtrack, first_frame, patches, mask):
        self.call_count += 1
        names = [self.get_speaker((first_frame + index) / 25) for index in range(mask.shape[1])]
        colors = [FACE_COLORS.get(name, (255, 255, 255)) for name in names]
        levels = np.median(patches, axis=(2, 3))
        return np.where(
            np.abs(levels - np.dot(colors, [0.299, 0.587, 0.114])[None]) < 12, 0.99, 0.01
        )


def write_video(
    file,
    render_frame,
    timestamps,
    codec="libx264",
    pixel_format="yuv420p",
    rotation=0,
    audio_codec=None,
    start=0,
    timescale=1000,
):
    """Encodes `render_frame(time)` for each of `timestamps`, and returns `file`.

    `rotation` is the display rotation in degrees. `audio_codec` adds a tone from 1 to 1.2 s.
    """
    container_options = {"movflags": "faststart"} if file.suffix in (".mp4", ".mov") else {}
    with av.open(str(file), "w", container_options=container_options) as container:
        options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 25, options, time_base=Fraction(1, timescale))
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = np.rot90(render_frame(0), -rotation // 90).shape
        encoder.pix_fmt = pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        track = audio_codec and container.add_stream(audio_codec, 48000, layout="mono")
        for time in timestamps:
            stored_pixels = np.ascontiguousarray(np.rot90(render_frame(time), -rotation // 90))
            frame = av.VideoFrame.from_ndarray(stored_pixels, "rgb24")
            frame.pts, frame.time_base = round(timescale * (start + time)), Fraction(1, timescale)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if track:
            sample_times = np.arange(round(48000 * timestamps[-1])) / 48000
            wave = np.sin(3000 * sample_times) * ((sample_times >= 1) & (sample_times < 1.2)) / 2
            frame = av.AudioFrame.from_ndarray(wave[None].astype("f"), "flt", "mono")
            frame.sample_rate, frame.time_base, frame.pts = 48000, Fraction(1, 48000), 48000 * start
            container.mux([*track.encode(frame), *track.encode()])
    return file


def make_timestamps(seconds):
    """Returns the frame timestamps of a 25 fps video that lasts `seconds`."""
    return np.arange(round(25 * seconds)) / 25


def draw_conversation(time):
    """Draws the frame at `time`. Red speaks until 4 s, except from 2 to 2.3 s; otherwise blue."""
    speaker_name = "red" if time < 4 and not 2 <= time < 2.3 else "blue"
    return draw_frame(time, {"red": 40, "blue": 240}, speaker_name)
