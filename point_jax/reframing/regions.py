"""Finds the content region of each shot, where a video has black bars."""

from collections.abc import Sequence

import numpy as np

from point_jax.cropping.selection import CropBox
from point_jax.reframing.black_bars import BarDetector
from point_jax.reframing.subjects import FrameFaces
from point_jax.video.shots import Sample

_REGION_TOLERANCE = 4  # pixels


class RegionFinder:
    """Finds each shot's content region, from the frames that are ranked."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._size = size
        self._regions: dict[float, CropBox | None] = {}
        self._shot_start, self._detector = 0.0, BarDetector(size)

    def add_sample(self, sample: Sample) -> None:
        if sample.shot_start != self._shot_start:
            self._regions[self._shot_start] = self._detector.find_content_box()
            self._shot_start, self._detector = sample.shot_start, BarDetector(self._size)
        frame = sample.frame
        self._detector.add_frame(
            frame.pixels if frame.size == self._size else frame.to_srgb(*self._size)
        )

    def list_regions(self, frames: Sequence[FrameFaces]) -> dict[float, CropBox]:
        """Returns each shot's region by its start. It changes only if the bars do.

        A shot whose top-ranked face lies outside its region has no bars, but a black background.
        So may a shot without people, such as a slide, unless one with people has the same bars.
        """
        full_frame = (0, 0, *self._size)
        by_shot = self._regions | {self._shot_start: self._detector.find_content_box()}
        for frame in frames:
            content = by_shot.get(frame.shot_start) or full_frame
            for face in list(frame.faces.values())[:1]:
                center = (face[:2] + face[2:]) / 2
                if (center < content[:2]).any() or (center > content[2:]).any():
                    by_shot[frame.shot_start] = full_frame
        starts_with_people = {frame.shot_start for frame in frames if frame.faces}
        confirmed = {by_shot[start] or full_frame for start in starts_with_people}
        for start in by_shot.keys() - starts_with_people:
            if (bounds := by_shot[start]) and not any(_is_close(bounds, box) for box in confirmed):
                by_shot[start] = full_frame
        previous = next(filter(None, by_shot.values()), full_frame)
        regions = {}
        for start, region in by_shot.items():
            if region and not _is_close(region, previous):
                previous = region
            regions[start] = previous
        return regions


def _is_close(region: CropBox, other: CropBox) -> bool:
    return bool(np.abs(np.subtract(region, other)).max() <= _REGION_TOLERANCE)
