"""The TFDS builders, which write packs of images and label sets as ArrayRecord files."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from absl import logging
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder
from tensorflow_datasets.proto import tf_example_pb2

from data_pipelines.datasets import cache
from data_pipelines.records import PERSON_FIELDS

Example = dict[str, Any]

# A record holds either an encoded image, or a reference to a row of a pack.
IMAGE_FEATURES = {"image": tfds.features.Image()}
PACK_REFERENCE_FEATURES = {"pack": tfds.features.Text(), "row": tfds.features.Scalar(np.int64)}
LABEL_FEATURES = {
    "boxes": tfds.features.Tensor(shape=(None, 4), dtype=np.float32),
    "labels": tfds.features.Tensor(shape=(None,), dtype=np.bool_),
    "name": tfds.features.Text(),
    "event": tfds.features.Text(),
    "group": tfds.features.Text(),
    **{field: tfds.features.Tensor(shape=(None,), dtype=np.float32) for field in PERSON_FIELDS},
}


class _Builder(ShardBasedBuilder):
    """Writes the examples of each split to one file, in order.

    TFDS writes to a temporary directory and renames it last, so a directory that exists is
    complete. Its default builder shuffles, and needs TensorFlow above 1 GB; this one does not.
    """

    VERSION = tfds.core.Version(cache.VERSION)

    def __init__(
        self,
        root: Path,
        key: str,
        features: Mapping[str, Any],
        splits: Mapping[str, Iterable[Example]],
        metadata: Mapping[str, Any],
    ) -> None:
        """`metadata` is read after the last example, so the iterables may still fill it."""
        self._features, self._splits, self._metadata = features, splits, metadata
        config = tfds.core.BuilderConfig(name=key)
        super().__init__(data_dir=root, config=config, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(self._features),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        return {name: [lambda name=name: enumerate(self._splits[name])] for name in self._splits}

    def _download_and_prepare(self, *arguments: Any, **options: Any) -> None:
        super()._download_and_prepare(*arguments, **options)
        self.info.metadata.update(self._metadata)

    def download_and_prepare(self, **options: Any) -> None:
        super().download_and_prepare(**options)
        cache.restrict_files(Path(self.data_dir))


class PointPacks(_Builder):
    """Writes one pack. TFDS names the directory `cache.PACKS_DIRECTORY` after this class."""


class PointLabels(_Builder):
    """Writes one label set. TFDS names the directory `cache.LABELS_DIRECTORY` after this class."""


def parse_image_bytes(serialized: bytes) -> bytes:
    """Returns the encoded image in a serialized record of a pack."""
    example = tf_example_pb2.Example.FromString(serialized)
    return example.features.feature["image"].bytes_list.value[0]


@contextlib.contextmanager
def suppress_tfds_output() -> Iterator[None]:
    """Suppresses the output of TFDS, which describes downloads and warns of expected conditions."""
    tfds.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.set_verbosity(verbosity)
