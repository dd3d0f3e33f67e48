"""The base of the outputs that select crop boxes and write files for each image."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from data_pipelines.errors import PhotoError, UserError
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import create_progress_bar
from point_jax.cropping.selection import select_crop_box
from point_jax.cropping.specs import parse_crop_specs
from point_jax.predicting.discovery import read_signature
from point_jax.predicting.manifest import Manifest, Source
from point_jax.predicting.outputs.base import Job, Output, Results
from point_jax.predicting.schema import ImagePrediction, get_boxes, get_subjects


class FramedOutput(Output):
    """Adds `crop` or `crops` to each prediction, and writes files through a `Manifest`."""

    options: ClassVar[Mapping[str, str]] = {
        "aspect": "The crops' aspect ratios, such as 9:16 or 1:1,16:9. Without --size, the "
        "default is 1:1.",
        "size": "The crops' sizes in pixels, such as 1200x630 or 1200x630,400x400.",
        "framing": "largest, the default, or upper_body or head to zoom to the main person.",
    }
    # The output's flag, what one of its files is called, and the title of its progress bar.
    _labels: ClassVar[tuple[str, str, str]]

    def __init__(
        self,
        path: Path,
        aspect: str | None = None,
        size: str | None = None,
        framing: str = "largest",
    ) -> None:
        super().__init__(path)
        specs = parse_crop_specs(aspect, size, framing)
        # As in `get_crop_boxes`, a single crop has no name.
        self._specs = specs if len(specs) > 1 else {"": next(iter(specs.values()))}
        self._manifest = Manifest(path, *self._labels[:2])

    def start_job(self, job: Job) -> None:
        self._job = job
        self._manifest.create_file()

    def add_fields(self, prediction: ImagePrediction) -> ImagePrediction:
        subjects = get_subjects(prediction, self._job.get_box_kind(get_boxes(prediction)))
        size = (prediction["width"], prediction["height"])
        boxes = {
            name: list(select_crop_box(size, spec, subjects)) for name, spec in self._specs.items()
        }
        if "" in boxes:
            prediction.pop("crops", None)
            return prediction | {"crop": boxes[""]}
        prediction.pop("crop", None)
        return prediction | {"crops": boxes}

    def write(self, results: Results) -> None:
        self._manifest.read_entries()
        ranked = (
            (path, prediction)
            for path, prediction in results.lines()
            if "error" not in prediction and "frame" not in prediction
        )
        outcomes = map_in_threads(lambda result: self._write_if_unchanged(*result), ranked)
        for outcome in create_progress_bar(self._labels[2], results.count, outcomes):
            if isinstance(outcome, PhotoError):
                self._job.report_failure(str(outcome))
            elif isinstance(outcome, UserError):
                raise outcome

    def _write_if_unchanged(self, image_path: Path, prediction: Any) -> None:
        signature = read_signature(image_path)
        if signature is None:  # unreachable, which the summary has counted as a failure
            return
        if signature != prediction["file"]:
            raise PhotoError(f"{image_path} changed after it was ranked; run the command again.")
        self._write_files(Source(image_path, signature), prediction)

    @abc.abstractmethod
    def _write_files(self, source: Source, prediction: ImagePrediction) -> None:
        """Writes one image's files. It is called from several threads."""
