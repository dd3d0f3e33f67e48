"""Writes a static web page of the predictions, which works offline and from any directory."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from data_pipelines import images
from data_pipelines.errors import UserError
from data_pipelines.images.drawing import make_thumbnail
from data_pipelines.records import Record
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_bytes, hash_json
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import create_progress_bar
from data_pipelines.utils.streams import raise_first_error
from point_jax.predicting.csv_table import format_path_cell, has_relative_path
from point_jax.predicting.discovery import read_signature
from point_jax.predicting.outputs.base import OUTPUTS, Job, Output, Results, Shard
from point_jax.predicting.sanitizing import remove_directories
from point_jax.predicting.schema import Prediction

_LOGGER = logging.getLogger(__name__)

_MARKER_CONTENT = "This is a report of point_jax.\n"
_PAGE_DIRECTORY = Path(__file__).with_name("page")
_THUMBNAILS_DIRECTORY, _DATA_FILE, _THUMBNAIL_SIZE = "thumbnails", "data.js", 1024

_Span = dict[str, Any]  # the `id` that ranks first, or None, from `start` to `end` seconds


@OUTPUTS.register("report")
class Report(Output):
    """Shows exactly the files that the command names. Shards write one report together."""

    help = "A directory for a web page that shows the results."

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not (self.is_empty() or _is_report_directory(path)):
            raise UserError(
                f"{path} is not an earlier report; give --report a directory of its own."
            )

    def start_job(self, job: Job) -> None:
        self._job = job
        self._thumbnails = self.path / _get_shard_directory(job.shard) / _THUMBNAILS_DIRECTORY
        self.path.mkdir(parents=True, exist_ok=True)
        with self._get_lock():
            files.write_text(self.path / paths.GENERATED_MARKER, _MARKER_CONTENT)

    def on_image_decoded(self, image_path: Path, signature: str | None, record: Record) -> None:
        self._ensure_thumbnail(image_path, signature, lambda: record, images.size_of(record))

    def write(self, results: Results) -> None:
        with self._get_lock():
            self._remove_other_jobs(results.shard)
            self._write_page(results.shard)
        self._write_data(results)
        _LOGGER.info(f"The report is {self.path / 'index.html'}")

    def _get_lock(self) -> filelock.BaseFileLock:
        """Returns the lock that serializes the shards' writes to shared files."""
        return filelock.FileLock(self.path / ".lock")

    def _remove_other_jobs(self, shard: Shard) -> None:
        """Removes the data of earlier commands, which may show images that this report must not."""
        for directory in self.path.glob("shards-*"):
            if directory != self.path / _get_shard_directory(shard).parent:
                shutil.rmtree(directory)
        if shard.shard_count > 1:
            (self.path / _DATA_FILE).unlink(missing_ok=True)
            shutil.rmtree(self.path / _THUMBNAILS_DIRECTORY, ignore_errors=True)

    def _write_page(self, shard: Shard) -> None:
        scripts = ""
        for index in range(shard.shard_count):
            source = _get_shard_directory(shard._replace(shard_index=index)) / _DATA_FILE
            scripts += f'<script src="{source.as_posix()}"></script>'
        for file in _PAGE_DIRECTORY.iterdir():
            text = file.read_text(encoding="utf-8")
            files.write_text(self.path / file.name, text.replace("<!-- lines -->", scripts))

    def _write_data(self, results: Results) -> None:
        """Writes this shard's data file. Reuses existing thumbnails, and removes unused ones."""
        directory = self.path / _get_shard_directory(results.shard)
        unused = set(self._thumbnails.glob("*.jpg"))

        def build_entry(result: tuple[Path, Any]) -> dict[str, Any]:
            image_path, prediction = result
            signature = read_signature(image_path)
            name = self._get_display_name(image_path, prediction)
            prediction = prediction | {"image": name}
            if "error" in prediction:
                message = remove_directories(prediction["error"], image_path, name)
                return prediction | {"error": message}
            if signature != prediction.get("file"):  # the file has changed since it was ranked
                return prediction
            size = (prediction["width"], prediction["height"])
            is_frame = "frame" in prediction

            def load_record() -> Record:
                if is_frame:
                    from data_pipelines.video import decoding  # late, as images do not need PyAV

                    frame = decoding.read_frame_at(image_path, prediction["time"])
                    return Record(frame.pixels, np.zeros((0, 4)))
                return self._job.get_record(image_path, prediction)

            thumbnail_file = self._ensure_thumbnail(
                image_path, f"{signature}{prediction.get('frame', '')}", load_record, size
            )
            if thumbnail_file is None:
                return prediction
            unused.discard(thumbnail_file)
            prediction = prediction | {"picture": thumbnail_file.relative_to(self.path).as_posix()}
            if is_frame:  # it cannot be reviewed, as training takes only images
                return prediction
            return prediction | {
                "path": format_path_cell(image_path, Path.cwd(), relative=True),
                # These keys identify a review answer after a move, or after a metadata edit.
                "keys": [
                    hash_json([paths.canonicalize_path(image_path), size]),
                    hash_json([image_path.name, image_path.stat().st_size, size]),
                ],
            }

        def iter_script() -> Iterator[bytes]:
            model = Path(results.model).name if Path(results.model).is_absolute() else results.model
            metadata = {"model": model, "notes": results.notes, "parts": results.shard.shard_count}
            yield b"(globalThis.SHARDS ??= [])"
            yield f".push({{...{json.dumps(metadata)}, lines: [\n".encode()
            timelines: dict[str, list[_Span]] = {}
            key_results = _select_key_frames(self._record_timelines(results.lines(), timelines))
            entries = raise_first_error(map_in_threads(build_entry, key_results))
            for prediction in create_progress_bar("Writing the report", results.count, entries):
                yield f"{json.dumps(prediction)},\n".encode()
            yield f"], timelines: {json.dumps(list(timelines.items()))}}});\n".encode()

        files.write_atomically(directory / _DATA_FILE, iter_script())
        for file in unused:
            file.unlink()

    def _get_display_name(self, image_path: Path, prediction: Prediction) -> str:
        """Returns the path as it was typed or, if that is absolute, a relative one."""
        if has_relative_path(prediction):
            return prediction["image"]
        if image_path.is_relative_to(Path.cwd()):
            return image_path.relative_to(Path.cwd()).as_posix()
        return self._job.get_relative_name(image_path)

    def _record_timelines(
        self, results: Iterable[tuple[Path, Prediction]], timelines: dict[str, list[_Span]]
    ) -> Iterator[tuple[Path, Prediction]]:
        """Yields `results`, and records each video's top-ranked ids in `timelines`, by its name."""
        for image_path, prediction in results:
            if "frame" in prediction:
                spans = timelines.setdefault(self._get_display_name(image_path, prediction), [])
                leader = next(
                    (person["id"] for person in prediction["people"] if person["rank"] == 1), None
                )
                if spans:
                    spans[-1]["end"] = prediction["time"]
                if not spans or spans[-1]["id"] != leader:
                    spans.append(
                        {"id": leader, "start": prediction["time"], "end": prediction["time"]}
                    )
            yield image_path, prediction

    def _ensure_thumbnail(
        self,
        image_path: Path,
        signature: str | None,
        load_record: Callable[[], Record],
        size: tuple[int, int],
    ) -> Path | None:
        """Returns the file of a thumbnail without metadata, creating it if it is missing."""
        key = ascii((paths.canonicalize_path(image_path), signature, _THUMBNAIL_SIZE))
        file = self._thumbnails / f"{hash_bytes(key.encode(), length=24)}.jpg"
        if not file.exists():
            side = min(max(size), _THUMBNAIL_SIZE)
            try:
                thumbnail, _ = make_thumbnail(load_record(), (side, side))
            except UserError:
                return None
            files.write_image(file, thumbnail)
        return file


def _select_key_frames(results: Iterable[tuple[Path, Any]]) -> Iterator[tuple[Path, Prediction]]:
    """Yields every image, and the frames of a video at which the top-ranked person changes."""
    last_leaders: dict[Path, list[str | None]] = {}
    for image_path, prediction in results:
        leader = [
            person.get("id") for person in prediction.get("people", ()) if person["rank"] == 1
        ]
        if "frame" not in prediction:
            yield image_path, prediction
        elif image_path not in last_leaders or (leader and leader != last_leaders[image_path]):
            last_leaders[image_path] = leader
            yield image_path, prediction


def _is_report_directory(directory: Path) -> bool:
    marker = directory / paths.GENERATED_MARKER
    return marker.is_file() and marker.read_bytes() == _MARKER_CONTENT.encode()


def _get_shard_directory(shard: Shard) -> Path:
    """Returns the directory, relative to the report, of a shard's data and thumbnails."""
    return (
        Path(f"shards-{shard.job_id}", str(shard.shard_index)) if shard.shard_count > 1 else Path()
    )
