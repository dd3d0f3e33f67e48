"""Ranks a video into one prediction per ranked frame, resuming from an earlier run."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from data_pipelines.errors import PhotoError, UserError
from data_pipelines.records import PERSON_FIELDS, Record
from data_pipelines.utils import paths
from point_jax.detectors.base import Detector
from point_jax.predicting.discovery import read_signature
from point_jax.predicting.journal import Journal
from point_jax.predicting.schema import (
    FramePrediction,
    Prediction,
    get_boxes,
    get_faces,
    get_person_values,
    serialize_frame_ranking,
)
from point_jax.rankers.base import Ranker
from point_jax.video.options import VideoOptions

if TYPE_CHECKING:
    from point_jax.video.observations import CachedFrameResult


@dataclasses.dataclass(frozen=True)
class VideoPredictor:
    """Produces the predictions for the videos of one command."""

    ranker: Ranker
    detector: Detector
    options: VideoOptions
    journal: Journal

    def get_options_digest(self, video: Path) -> str:
        """Returns the digest that resuming must match."""
        return self.ranker.create_video_pipeline(
            video, self.detector, self.options
        ).compute_digest()

    def predict_frames(self, video: Path, resumed_count: int = 0) -> Iterator[Prediction]:
        """Yields the predictions after the journal's first `resumed_count`, and marks the last."""
        image, signature = self.journal.format_path(video), read_signature(video)
        resumed = itertools.islice(self.journal.read_results_for([video]), resumed_count)
        previous: FramePrediction | None = None
        try:
            pipeline = self.ranker.create_video_pipeline(video, self.detector, self.options)
            options_digest = pipeline.compute_digest()
            cached = (_to_cached_result(cast(FramePrediction, result)) for _, result in resumed)
            for people, ranking in pipeline.rank_frames(cached):
                if previous:
                    yield previous
                previous = serialize_frame_ranking(image, people, ranking)
                previous["file"], previous["recipe"] = signature, options_digest
            if signature != read_signature(video):
                raise PhotoError(f"{video} changed while it was ranked; run the command again.")
            if previous is None:
                raise PhotoError(f"{self.detector.origin} has no boxes for {video}; add them.")
            yield previous | {"last": True}
        except UserError as error:
            if previous:
                yield previous
            yield {"image": image, "error": paths.escape_surrogates(str(error))}


def _to_cached_result(prediction: FramePrediction) -> "CachedFrameResult":
    from point_jax.video import observations  # late, as images do not need PyAV

    get_values = functools.partial(get_person_values, prediction)
    fields: dict[str, Any] = {name: get_values(name) for name in PERSON_FIELDS}
    output = observations.ModelOutput(
        get_values("still_score"), prediction.get("clarity"), get_faces(prediction)
    )
    people = Record(b"", get_boxes(prediction), **fields)
    return observations.CachedFrameResult(people, output, get_values("speaking"))
