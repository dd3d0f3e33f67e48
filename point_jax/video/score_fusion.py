"""Fuses each track's speech, motion and model probability over time.

    motion ← motion + (1 − exp(−Δt / τ)) · (measured motion − motion)
    logit  = w · log(p + δ) + weight · (log(motion + ε) + margin, for the current leader)
             + log((speech + δ) / (1 − speech + δ))

p is the model's softmax probability in the most recent frame on which it ran. `speech` averages the
probability of speaking as `motion` does. It counts as 0 in a frame in which nobody speaks.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from point_jax.results import Scores
from point_jax.video.tracker import MAX_OCCLUSION_SECONDS

TIME_CONSTANT, _MODEL_WEIGHT, _MARGIN = 1.2, 0.2, 0.25  # τ, w and the margin
_MOTION_EPSILON, _PROBABILITY_EPSILON = 0.3, 0.05  # ε and δ
SPEAKING_THRESHOLD = 0.5


@dataclasses.dataclass
class _Track:
    last_seen_time: float
    motion: float = 0.0
    probability: float = 0.0
    speech: float = 0.0


class TemporalScoreFusion:
    """The fusion state of one shot, by track id."""

    def __init__(self, motion_weight: float) -> None:
        self._motion_weight = motion_weight
        self._tracks: dict[str, _Track] = {}
        self._leader_id: str | None = None
        self._time: float | None = None
        self._frame_count = 0

    def get_probabilities(self, ids: Sequence[str]) -> Scores:
        return np.array([self._tracks[track_id].probability for track_id in ids])

    def update_logits(
        self,
        time: float,
        ids: Sequence[str],
        motions: Scores,
        probabilities: Scores | None,
        speaking: Scores | None = None,
    ) -> Scores:
        """Returns the next frame's logits. The last two arguments are None if not computed."""
        elapsed = 0 if self._time is None else time - self._time
        rate = 1 - math.exp(-elapsed / TIME_CONSTANT)
        self._drop_tracks(cutoff=time - elapsed - MAX_OCCLUSION_SECONDS)
        self._time = time
        # Speech starts as a plain mean of the frames, so that a shot opens on its speaker.
        self._frame_count += 1
        speech_rate = max(rate, 1 / self._frame_count)
        if not ids:
            return np.zeros(0)
        if speaking is not None:
            speaking = np.nan_to_num(speaking) * (speaking > SPEAKING_THRESHOLD).any()
        tracks = [self._tracks.setdefault(track_id, _Track(time)) for track_id in ids]
        for index, track in enumerate(tracks):
            track.last_seen_time = time
            track.motion += rate * (motions[index] - track.motion)
            if probabilities is not None:
                track.probability = probabilities[index]
            if speaking is not None and len(ids) > 1:
                track.speech += speech_rate * (speaking[index] - track.speech)

        motion_logits = np.log([track.motion + _MOTION_EPSILON for track in tracks])
        motion_logits += _MARGIN * np.array([track_id == self._leader_id for track_id in ids])
        logits = _MODEL_WEIGHT * np.log(self.get_probabilities(ids) + _PROBABILITY_EPSILON)
        logits += self._motion_weight * motion_logits
        if speaking is not None:
            speech = np.array([track.speech for track in tracks])
            logits += np.log((speech + _PROBABILITY_EPSILON) / (1 - speech + _PROBABILITY_EPSILON))
        # An occluded leader stays the leader.
        if self._leader_id in ids or self._leader_id not in self._tracks:
            self._leader_id = ids[int(logits.argmax())]
        return logits

    def _drop_tracks(self, cutoff: float) -> None:
        self._tracks = {
            track_id: track
            for track_id, track in self._tracks.items()
            if track.last_seen_time >= cutoff
        }
