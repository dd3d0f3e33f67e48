"""Caches the outputs of a frozen feature extractor, in one file per image."""

import dataclasses
import os
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.numpy

from data_pipelines.inputs import ENCODED, Inputs
from data_pipelines.records import Record
from data_pipelines.utils.hashing import hash_chunks


@dataclasses.dataclass(frozen=True)
class FeatureCache:
    """The cached features of one extractor, keyed by image and boxes but not by labels.

    Attributes:
        directory: The cache directory, which several extractors and processes may share.
        extractor_key: Changes with anything that changes the extractor's output.
    """

    directory: Path
    extractor_key: str

    def get_entry_file(self, record: Record) -> Path:
        """Returns the file of a dataset's record, whose image is bytes."""
        header = f"{self.extractor_key} {record.as_stored} {len(record.boxes)}".encode()
        chunks = [header, record.boxes.astype(np.float32).tobytes(), cast(bytes, record.image)]
        return self.directory / f"{hash_chunks(chunks, length=32)}.safetensors"

    def read_features(self, record: Record) -> Inputs:
        return read_entry(self.get_entry_file(record))


def is_valid_entry(file: Path) -> bool:
    """Returns whether `file` can be read. If so, it updates the file's time of last use."""
    try:
        read_entry(file)
        os.utime(file)
    except (OSError, safetensors.SafetensorError):
        return False
    return True


def read_entry(file: Path) -> Inputs:
    arrays = safetensors.numpy.load_file(file)
    return Inputs(image={ENCODED: arrays["image"]}, people={ENCODED: arrays["people"]})


def serialize_entry(image: np.ndarray, people: np.ndarray) -> bytes:
    return safetensors.numpy.save({"image": np.ascontiguousarray(image), "people": people})
