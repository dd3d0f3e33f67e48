"""Ranks the people of a clip's frames by the attention of Ramanathan et al.'s model."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from ml_collections import ConfigDict

from data_pipelines.errors import MissingFieldError, UserError
from point_jax.config.unused import DEEP_CUE_SETTINGS
from point_jax.models.key_actor import KeyActor
from point_jax.probabilities import compute_softmax
from point_jax.rankers.base import RANKERS
from point_jax.rankers.fitted.base import FitResult, FittedRanker
from point_jax.rankers.fitted.features import ImageFeatures
from point_jax.rankers.fitted.model_selection import compute_feature_scale
from point_jax.rankers.ramanathan.clips import (
    POSITION_WIDTH,
    Clip,
    build_clip,
    get_padded_shape,
    split_into_clips,
    stack_clips,
)
from point_jax.results import Scores

if TYPE_CHECKING:
    from data_pipelines.datasets.dataset import Dataset

_NOTE = (
    "Its details are reconstructed. It learned from the events of {clips} clips alone, and its "
    "tracks are made from the boxes."
)


@RANKERS.register("ramanathan")
class Ramanathan(FittedRanker):
    """Consecutive records of one `group` are the frames of a clip, in order."""

    fixed_cues = ("appearance", "scene")
    supported_fields = ()
    takes_clips = True
    setting_prefixes = tuple(f"personrank.{name}" for name in DEEP_CUE_SETTINGS)

    @staticmethod
    def check_data(dataset: "Dataset") -> None:
        train = dataset.get_split("train")
        keys = [(record.group, record.event) for record in train]
        frames = collections.Counter(group for group, _ in keys if group)
        if max(frames.values(), default=0) < 2:
            raise MissingFieldError("the method needs clips, and no `group` has several frames")
        if len({event for _, event in keys} - {""}) < 2:
            raise MissingFieldError(
                "the method learns from events, and the data has fewer than two kinds"
            )
        if not any(record.event for record in dataset.get_split("val")):
            raise MissingFieldError(
                "the method is chosen by the val split's events, and it has none"
            )

    @staticmethod
    def fit_weights(
        train: Sequence[ImageFeatures], val: Sequence[ImageFeatures], config: ConfigDict, seed: int
    ) -> FitResult:
        from point_jax.rankers.ramanathan import fitting  # late, as ranking does not need Optax

        events = sorted({frame.record.event for frame in train} - {""})

        def label_clips(frames: Sequence[ImageFeatures]) -> list[fitting.LabelledClip]:
            return [
                fitting.LabelledClip(
                    build_clip(clip_frames)[0],
                    np.equal.outer([frame.record.event for frame in clip_frames], events),
                )
                for clip_frames in split_into_clips(filter(len, frames))
            ]

        splits = [label_clips(train), label_clips(val)]
        scaling = _compute_scaling([example.clip for example in splits[0]])
        for example in itertools.chain(*splits):
            _standardize_clip(example.clip, scaling)
        params, choices = fitting.fit_events(splits[0], splits[1], seed)
        arrays: dict[str, Any] = {"params": params, **scaling}
        notes = [_NOTE.format(clips=len(splits[0]))]
        return FitResult(list(Ramanathan.fixed_cues), arrays, choices | {"events": events}, notes)

    def score_images(self, batch: Sequence[ImageFeatures]) -> list[tuple[Scores, Scores]]:
        if not batch:
            return []
        clip, tracks = build_clip(batch)
        _standardize_clip(clip, self.fit_result.arrays)
        padded = stack_clips([clip], 1, *get_padded_shape([clip]))
        importance = np.asarray(self._attend(*padded)[0][0])
        logits = [
            frame[frame_tracks] for frame, frame_tracks in zip(importance, tracks, strict=False)
        ]
        return [
            (compute_softmax(frame_logits.astype(np.float64)), frame_logits)
            for frame_logits in logits
        ]

    def _batch_images(self, items: Iterable[ImageFeatures | UserError]) -> Iterator[list[Any]]:
        for is_error, run in itertools.groupby(items, lambda item: isinstance(item, UserError)):
            group: Iterator[Any] = run
            yield from ([error] for error in group) if is_error else split_into_clips(group)

    @functools.cached_property
    def _attend(self) -> Callable[..., Any]:
        params: Any = jax.device_put(self.fit_result.arrays["params"])
        width, events = params["events"]["kernel"].shape
        return functools.partial(jax.jit(KeyActor(events, width).apply), {"params": params})


def _compute_scaling(clips: Sequence[Clip]) -> dict[str, np.ndarray]:
    """Scales each position feature to the same variance as all appearance features together."""
    scenes = np.vstack([clip.scenes for clip in clips])
    people = np.vstack([clip.people[clip.mask] for clip in clips])
    position_scale = people[:, :POSITION_WIDTH].std(axis=0) + 1e-6
    scale = np.concatenate([position_scale, compute_feature_scale(people[:, POSITION_WIDTH:])])
    return {
        "scene_mean": scenes.mean(axis=0),
        "scene_scale": compute_feature_scale(scenes).astype(np.float32),
        "person_mean": people.mean(axis=0),
        "person_scale": scale.astype(np.float32),
    }


def _standardize_clip(clip: Clip, scaling: Mapping[str, np.ndarray]) -> None:
    clip.scenes[:] = (clip.scenes - scaling["scene_mean"]) / scaling["scene_scale"]
    clip.people[:] = (clip.people - scaling["person_mean"]) / scaling["person_scale"]
