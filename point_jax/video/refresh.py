"""Decides on which frames the detector and the model run, without waiting for their results."""

import math

import numpy as np

from point_jax.video import shots
from point_jax.video.tracker import MAX_OCCLUSION_SECONDS

_TIME_TOLERANCE = 1e-3


class RefreshSchedule:
    """The model runs every `interval` seconds. With `skips_detection`, so does the detector."""

    def __init__(self, interval: float, skips_detection: bool) -> None:
        self._interval, self._skips_detection = interval - _TIME_TOLERANCE, skips_detection
        self._detected_shot = self._scored_shot = -1
        self._detection_time = self._model_time = self._people_time = -math.inf
        self._thumbnail = np.zeros(0, np.int16)  # of the most recent detection

    def should_detect(self, sample: shots.Sample) -> bool:
        """Takes the next frame. A new shot or a changed scene is detected at once."""
        time = sample.frame.time
        # A person who enters must be found in time, even if the model's interval is long.
        interval = min(self._interval, MAX_OCCLUSION_SECONDS - _TIME_TOLERANCE)
        if sample.shot != self._detected_shot or time - self._detection_time > interval:
            self._detected_shot, self._detection_time = sample.shot, time
        elif self._skips_detection and not shots.has_changed(self._thumbnail, sample.thumbnail):
            return False
        self._thumbnail = sample.thumbnail
        return True

    def should_run_model(self, time: float, shot: int) -> bool:
        """Takes the next frame in which people were detected. A new scene is scored at once."""
        has_lost_tracks = time - self._people_time > MAX_OCCLUSION_SECONDS + 1
        self._people_time = time
        if shot != self._scored_shot or has_lost_tracks or time - self._model_time > self._interval:
            self._scored_shot, self._model_time = shot, time
            return True
        return False
