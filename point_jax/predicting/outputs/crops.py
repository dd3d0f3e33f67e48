"""Writes each image, cropped to its main person, to a directory."""

import logging
from pathlib import Path
from typing import Any

from data_pipelines.errors import PhotoError, UserError
from data_pipelines.utils import paths
from data_pipelines.utils.hashing import hash_json
from point_jax.cropping import encoding
from point_jax.predicting.discovery import select_shard
from point_jax.predicting.manifest import Source
from point_jax.predicting.outputs.base import OUTPUTS, Job, Results
from point_jax.predicting.outputs.framed import FramedOutput
from point_jax.predicting.schema import ImagePrediction, get_crop_boxes

_LOGGER = logging.getLogger(__name__)

_MAX_NAMED_FILES = 5


@OUTPUTS.register("crops")
class Crops(FramedOutput):
    """Writes all of an image's crops from one decoding. Several get a subdirectory each."""

    help = "The directory in which to write each image, cropped to its main person."
    _labels = ("crops", "crop", "Cropping")

    def __init__(self, path: Path, **options: Any) -> None:
        super().__init__(path, **options)
        if not (self.is_empty() or self._manifest.file.exists()):
            raise UserError(
                f"{path} is not a directory of earlier crops; give --crops a directory of its own."
            )
        self._current_files: set[Path] = set()
        self._animated_images: set[Path] = set()
        self._enlargements: list[tuple[float, Path]] = []

    def start_job(self, job: Job) -> None:
        super().start_job(job)
        (self.path / paths.GENERATED_MARKER).touch()

    def write(self, results: Results) -> None:
        super().write(results)
        if any("frame" in prediction for _, prediction in results.lines()):
            _LOGGER.info("Videos have no crops; `point-jax reframe` crops a video.")
        if self._animated_images:
            _LOGGER.info(
                f"Cropped only the first frame of {len(self._animated_images)} animated or "
                f"multi-page files, such as {min(self._animated_images)}."
            )
        if self._enlargements:
            scale, file = max(self._enlargements)
            _LOGGER.warning(
                f"{len(self._enlargements)} crops are enlarged, as their images have too few "
                f"pixels for --size; {file} is enlarged the most, {scale:.2f} times."
            )
        if stale_files := self._find_stale_files():
            _LOGGER.info(
                f"{len(stale_files)} files among the crops are stale or from another command, and "
                f"were left unchanged: {', '.join(map(str, stale_files[:_MAX_NAMED_FILES]))}"
                f"{', …' * (len(stale_files) > _MAX_NAMED_FILES)}"
            )
        _LOGGER.info(f"The crops are in {self.path}")

    def _write_files(self, source: Source, prediction: ImagePrediction) -> None:
        pending: dict[Path, tuple[encoding.CropRegion, str]] = {}
        conflict = None
        for name, box in get_crop_boxes(prediction).items():
            file = self.path / name / self._job.get_relative_name(source.path)
            region = encoding.CropRegion(tuple(box), self._specs[name].size)  # type: ignore[arg-type]
            content_key = hash_json([source.signature, *filter(None, region)])
            try:
                if self._manifest.is_current(file, source, content_key, self._job.overwrite):
                    self._record_crop(file, region)
                else:
                    pending[file] = region, content_key
            except PhotoError as error:  # the image's other crops are still written
                conflict = conflict or error
        if pending:
            record = self._job.get_record(source.path, prediction)
            crops = encoding.extract_crops(record, [region for region, _ in pending.values()])
            for crop, (file, (region, content_key)) in zip(crops, pending.items(), strict=True):
                content = encoding.encode_crop(crop, file.suffix)
                self._manifest.write_file(file, source, content_key, content)
                self._record_crop(file, region)
                if crop.is_animated:
                    self._animated_images.add(source.path)
        if conflict:
            raise conflict

    def _record_crop(self, file: Path, region: encoding.CropRegion) -> None:
        self._current_files.add(file)
        if region.scale > 1:
            self._enlargements.append((region.scale, file))

    def _find_stale_files(self) -> list[Path]:
        """Returns the images of this shard that this run neither wrote nor found current."""
        crop_files = filter(paths.is_image, paths.walk_files(self.path, lambda *_: None))
        others = {file: file.name for file in crop_files if file not in self._current_files}
        return list(select_shard(others, self._job.shard.shard_index, self._job.shard.shard_count))
