"""Runs a frozen feature extractor once on each image, so that training steps need not."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

from data_pipelines.boxes import BoxKind
from data_pipelines.datasets import feature_cache
from data_pipelines.datasets.dataset import Split
from data_pipelines.datasets.feature_cache import FeatureCache
from data_pipelines.utils import files
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import raise_first_error
from point_jax.config import ModelSettings
from point_jax.models.build import Variables, build_model, get_external_trunk_id
from point_jax.models.features import get_child_variables
from point_jax.rankers.point import PointRanker
from point_jax.rankers.point_settings import load_full_variables
from point_jax.runtime import cache_directory
from point_jax.store.model import compute_checksum


class FrozenEncoder:
    """Fills the feature cache of a frozen extractor, which later runs reuse."""

    def __init__(
        self,
        architecture: ModelSettings,
        variables: Variables,
        box_kind: BoxKind,
        chunk: int,
        code_digests: Iterable[str],
    ) -> None:
        """`code_digests` are those of any custom modules in the extractor."""
        self._architecture = architecture
        self._variables = jax.device_get(variables)
        self._box_kind = box_kind
        self._chunk = chunk
        features = build_model(architecture, jax.default_backend()).features
        feature_variables = get_child_variables("features", self._variables)
        trunks = [get_child_variables(name, feature_variables) for name in features.get_trunks()]
        weights = get_external_trunk_id(architecture) or compute_checksum(jax.tree.leaves(trunks))
        extractor_key = repr((features.frozen_as, weights, box_kind, list(code_digests)))
        self.feature_cache = FeatureCache(
            cache_directory.prune_cache_directory("features"), extractor_key
        )

    def encode_split(
        self, split: Split, indices: Sequence[int]
    ) -> dict[int, tuple[Path, np.ndarray]]:
        """Encodes the uncached images at `indices`. Returns each image's cache file and labels."""
        entries = {}
        for index in indices:
            record = split[index]
            entries[index] = self.feature_cache.get_entry_file(record), record.is_important
        missing = [
            index for index in indices if not feature_cache.is_valid_entry(entries[index][0])
        ]
        if missing:
            batches = self._ranker.encode_records(split[index] for index in missing)
            encoded_images = raise_first_error(itertools.chain.from_iterable(batches))
            progress = create_progress_bar("Encoding", len(missing), encoded_images)
            for encoded, index in zip(progress, missing, strict=True):
                content = feature_cache.serialize_entry(encoded.event, encoded.people)
                files.write_atomically(entries[index][0], [content], is_shared=True)
        return entries

    @functools.cached_property
    def _ranker(self) -> PointRanker:
        variables = load_full_variables(self._architecture, self._variables)
        return PointRanker(self._architecture, variables, self._box_kind, chunk=self._chunk)
