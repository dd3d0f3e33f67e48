"""The interface of everything that `predict` derives from its predictions."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from data_pipelines.boxes import Boxes, BoxKind
from data_pipelines.records import Record
from data_pipelines.utils import paths
from point_jax.predicting.schema import ImagePrediction, Prediction, RankingFields
from point_jax.runtime.registry import Registry

__all__ = ["OUTPUTS", "Output", "Results"]


class Shard(NamedTuple):
    """One of `shard_count` partitions of a command's files. They share a `job_id`."""

    shard_index: int
    shard_count: int
    job_id: str


@dataclasses.dataclass(frozen=True)
class Job:
    """The context of the command, for its outputs.

    Attributes:
        shard: The partition of the files that it ranks.
        overwrite: Whether --overwrite was given.
        get_box_kind: Returns whether an image's boxes are of faces or of bodies.
        get_relative_name: Returns an image's path relative to the common parent of all inputs.
        get_record: Returns the record with which to decode the image of a prediction.
        report_failure: Counts a failure in the summary, with its message.
    """

    shard: Shard
    overwrite: bool
    get_box_kind: Callable[[Boxes], BoxKind]
    get_relative_name: Callable[[Path], str]
    get_record: Callable[[Path, RankingFields], Record]
    report_failure: Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Results:
    """The results for the files that a command names, including those of an earlier run.

    Attributes:
        lines: Returns an iterator over each file's path and its prediction, which is the dictionary
            of one JSON line. A video has one for each ranked frame.
        count: The number of images and videos.
        model: The model's name.
        notes: Caveats for a reader of the results.
        shard: The partition of the files that these results cover.
    """

    lines: Callable[[], Iterator[tuple[Path, Prediction]]]
    count: int
    model: str
    notes: Sequence[str]
    shard: Shard


class Output(abc.ABC):
    """An artifact that is derived from the results. Its registered name becomes a flag.

    Attributes:
        help: The flag's help.
        options: The help of any further flags, whose values go to the constructor by name.
        owns_directory: Whether no other output may be inside `path`.
        path: The flag's value.
    """

    help: ClassVar[str]
    options: ClassVar[Mapping[str, str]] = {}
    owns_directory: ClassVar[bool] = True

    def __init__(self, path: Path) -> None:
        """Is called before any image is ranked, so a subclass validates `path` here."""
        self.path = path

    def is_empty(self) -> bool:
        """Returns whether `path` is missing, or a directory that holds only predictions."""
        if not self.path.is_dir():
            return not self.path.exists()
        children = (
            file for file in self.path.iterdir() if not paths.is_hidden_or_system_file(file)
        )
        return all(file.suffix in (".jsonl", ".origin", ".csv") for file in children)

    def start_job(self, job: Job) -> None:  # noqa: B027
        """Is called once the command is known to be valid, before the first image is ranked."""

    def add_fields(self, prediction: ImagePrediction) -> ImagePrediction:
        """Returns `prediction` with any fields that this output adds."""
        return prediction

    def on_image_decoded(self, image_path: Path, signature: str | None, record: Record) -> None:  # noqa: B027
        """Receives an image before it is ranked, so that `write` need not decode it again.

        It is called from several threads, and not for the images that an earlier run ranked.

        Args:
            image_path: The image's path.
            signature: The `file` field of its prediction.
            record: The decoded image and its people.
        """

    @abc.abstractmethod
    def write(self, results: Results) -> None:
        """Writes the output to `path`, once every file has been ranked.

        Args:
            results: The predictions.
        """


OUTPUTS: Registry[Output] = Registry("point_jax.predicting.outputs")
