"""The journal of `predict`: a resumable JSON Lines file, with a `.origin` file for provenance."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_json
from point_jax.predicting.schema import Prediction

ALL_FILES_SHARD = "0/1"  # the shard that holds every file
_OVERWRITE_HINT = "Choose another --output, or pass --overwrite to start from scratch."
_ORIGIN_MISMATCHES = {
    "model": "another model",
    "boxes": "boxes from elsewhere",
    "shard": "another shard",
}


def read_base_directory(file: Path) -> Path:
    """Returns the directory that the paths in `file` are relative to: that of its first run.

    It is stored both as an absolute path and relative to `file`, because either may have moved.
    """
    try:
        stored = json.loads(get_origin_file(file).read_bytes())["directory"]
        candidates = [
            Path(os.path.normpath(file.resolve().parent / candidate)) for candidate in stored
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return Path.cwd()
    if Path.cwd() in candidates:
        return Path.cwd()
    return next((candidate for candidate in candidates if candidate.is_dir()), Path.cwd())


def read_predictions(file: Path, hint: str) -> Iterator[Prediction]:
    """Yields the predictions, except a last line that an interruption truncated.

    Raises:
        UserError: A line is invalid. `hint` ends the message.
    """
    with file.open("rb") as stream:
        for number, text in enumerate(stream, 1):
            try:
                if text.strip():
                    yield _validate_prediction(json.loads(text))
            except (ValueError, KeyError, TypeError):
                if not text.endswith(b"\n") and b'{"image"'.startswith(text.strip()[:8]):
                    return
                raise UserError(
                    f"{file}, line {number}, is not one that predict wrote. {hint}"
                ) from None


class Journal:
    """Reads and appends to a file of predictions. Constructing a journal writes nothing.

    Raises:
        UserError: Unless `overwrite` is set, `file` was not written by `predict`, or is of another
            model, source of boxes or shard.
    """

    def __init__(
        self,
        file: Path,
        display_name: Path,
        model: str,
        boxes: str | Path,
        shard: str,
        overwrite: bool,
    ) -> None:
        self.file, self._origin_file = file, get_origin_file(file)
        self.display_name = display_name
        resumes = not overwrite and file.exists() and file.stat().st_size > 0
        self._directory = read_base_directory(file) if resumes else Path.cwd()
        self._is_in_directory = self._directory == Path.cwd()
        # Every prediction has this digest, so that concatenated shards can be recognized. Shards
        # may reach an annotation file by different paths, so only its name is hashed.
        self.origin_digest = hash_json([model, boxes if isinstance(boxes, str) else boxes.name])
        if isinstance(boxes, Path) and paths.is_local(boxes):
            boxes = os.path.relpath(boxes.resolve(), self._directory)
        self._origin: dict[str, object] = {"model": model, "boxes": str(boxes), "shard": shard}
        if resumes:
            self._check_origin()
        relative_directory = os.path.relpath(self._directory, file.resolve().parent)
        self._origin["directory"] = [str(self._directory), relative_directory]

    def format_path(self, path: Path) -> str:
        """Returns the string to store for `path`, which is absolute outside the base directory."""
        return str(path if self._is_in_directory else path.absolute())

    def resolve_path(self, prediction: Prediction) -> Path:
        path = paths.parse_path(prediction["image"])
        return path if path.is_absolute() else self._directory / path

    def read_predictions(self) -> Iterator[Prediction]:
        hint = "Choose another --output or, if the file is predict's, remove that line."
        return read_predictions(self.file, hint) if self.file.exists() else iter(())

    def read_results(self) -> Iterator[tuple[Path, Prediction]]:
        """Yields each prediction with its file's path."""
        return (
            (self.resolve_path(prediction), prediction) for prediction in self.read_predictions()
        )

    def read_results_for(self, media_files: Iterable[Path]) -> Iterator[tuple[Path, Prediction]]:
        """Like `read_results`, for only `media_files`."""
        requested = set(map(paths.canonicalize_path, media_files))
        results = self.read_results()
        return (result for result in results if paths.canonicalize_path(result[0]) in requested)

    def rewrite_predictions(self, predictions: Iterable[Prediction]) -> None:
        """Replaces the file's content, and prepares it for `append_prediction`."""
        files.write_json(self._origin_file, self._origin)
        files.write_atomically(self.file, map(self._serialize_prediction, predictions))

    def append_prediction(self, prediction: Prediction) -> Prediction:
        """Appends `prediction`, and returns it as it was stored."""
        files.append_bytes(self.file, self._serialize_prediction(prediction))
        return prediction

    def _serialize_prediction(self, prediction: Prediction) -> bytes:
        prediction["origin"] = self.origin_digest
        return json.dumps(prediction, allow_nan=False).encode() + b"\n"

    def _check_origin(self) -> None:
        try:
            stored = json.loads(self._origin_file.read_bytes())
            differing = [key for key in _ORIGIN_MISMATCHES if stored[key] != self._origin[key]]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            self._check_origin_digests(default=None)
            self._check_directory()
            return
        if self._origin["shard"] == ALL_FILES_SHARD and "shard" in differing:
            differing.remove("shard")  # the other shards' lines may have been appended
        if differing:
            key = differing[0]
            raise UserError(
                f"{self.display_name} holds results of {_ORIGIN_MISMATCHES[key]} ({stored[key]}, "
                f"and now {self._origin[key]}). {_OVERWRITE_HINT}"
            )
        self._check_origin_digests(default=self.origin_digest)

    def _check_origin_digests(self, default: str | None) -> None:
        """Raises `UserError` for a prediction of another origin. A missing origin is `default`."""
        predictions = self.read_predictions()
        digests = {prediction.get("origin", default) for prediction in predictions} or {default}
        if None in digests:
            raise UserError(
                f"{self.file} exists, and has no {self._origin_file.name} beside it to show that "
                f"predict wrote it. {_OVERWRITE_HINT}"
            )
        if digests != {self.origin_digest}:
            raise UserError(
                f"{self.display_name} holds results of another model, or of boxes from elsewhere. "
                f"{_OVERWRITE_HINT}"
            )

    def _check_directory(self) -> None:
        """Checks the working directory, since concatenated shards do not record their own."""
        ranked = (prediction for prediction in self.read_predictions() if "error" not in prediction)
        relative = [
            prediction
            for prediction in ranked
            if not paths.parse_path(prediction["image"]).is_absolute()
        ]
        if relative and not any(self.resolve_path(prediction).exists() for prediction in relative):
            raise UserError(
                f"None of the images of {self.file} is here, such as {relative[0]['image']}. "
                "Run the command in the directory in which its shards were run."
            )


def get_origin_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.origin")


def _validate_prediction(prediction: Any) -> Prediction:
    required_keys = {"error"} if "error" in prediction else {"width", "height", "people"}
    if not (isinstance(prediction["image"], str) and required_keys <= prediction.keys()):
        raise ValueError
    return prediction
