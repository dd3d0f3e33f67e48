"""The options of ranking a video, in a module that does not import PyAV."""

import dataclasses
import math
from pathlib import Path

from data_pipelines.errors import UserError

_MAX_FPS = 1000


@dataclasses.dataclass(frozen=True)
class VideoOptions:
    """How a video is ranked. `Ranker.rank_video` describes the fields."""

    fps: float
    refresh: float
    motion: float
    speaker_weights: Path | None = None

    def __post_init__(self) -> None:
        if not 0 < self.fps <= _MAX_FPS:
            raise UserError(f"fps is {self.fps}; it must be above 0, and at most {_MAX_FPS}.")
        for name in ("refresh", "motion"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name} is {getattr(self, name)}; it must be 0 or more.")
        if self.speaker_weights and not self.speaker_weights.is_file():
            raise UserError(f"speaker_weights is {self.speaker_weights}, which is not a file.")
