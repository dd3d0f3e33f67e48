"""The destinations of predictions: a JSON Lines file, a CSV, standard output, or only a cache."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.utils import files, paths
from data_pipelines.utils.hashing import hash_files, hash_json
from point_jax.predicting.csv_table import serialize_csv
from point_jax.predicting.journal import Journal, get_origin_file
from point_jax.predicting.schema import Prediction
from point_jax.runtime import cache_directory

STANDARD_OUTPUT = "-"
# Any other suffix implies another format. A number is that of a shard.
_OUTPUT_SUFFIX = re.compile(r"|\.(csv|jsonl|ndjson|txt|log|out|\d+)", re.IGNORECASE)


class JsonlSink:
    """Writes a JSON Lines file, which is also the journal.

    Attributes:
        file: The value of --output.
        journal_file: The file from which an interrupted run resumes.
        discards_journal: Whether the predictions of earlier runs are discarded.
    """

    def __init__(self, file: Path, overwrite: bool) -> None:
        if file.exists() and not file.is_file():
            raise UserError(f"{file} is not a file; give --output one, such as ranked.jsonl.")
        self.file = self.journal_file = file
        self.discards_journal = overwrite

    def check_not_input(self, inputs: Iterable[Path]) -> None:
        """Raises `UserError` if `file` is among `inputs`, even with --overwrite."""
        if not self.file.exists():
            return
        for file in inputs:
            if paths.is_same_file(file, self.file):
                raise UserError(f"{file} is an input of this command; choose another --output.")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Excludes other runs while this one writes."""
        lock = self.journal_file.with_name(f".{self.journal_file.name}.lock")
        with files.acquire_lock(lock, self.file):
            yield

    def start_run(self) -> None:
        """Is called once the command has been validated."""
        if self.discards_journal:
            self.journal_file.unlink(missing_ok=True)

    def add_prediction(self, prediction: Prediction) -> None:
        """Is called with each new prediction."""

    def finish_run(self, journal: Journal) -> None:
        """Is called once every image has been ranked."""


class CsvSink(JsonlSink):
    """Writes a CSV at the end of the run, from a journal in a hidden directory beside it."""

    def __init__(self, file: Path, overwrite: bool) -> None:
        super().__init__(file, overwrite)
        directory = file.with_name(f".{file.name}.resume")
        self.journal_file = directory / "lines.jsonl"
        self._digests_file = directory / "written.json"
        self._pending_file = directory / "draft.csv"
        self._initial_digest = self._hash_file()
        written_digests = files.read_json(self._digests_file) or []
        if self._initial_digest is None:
            self.discards_journal |= bool(written_digests)  # the user has deleted it
        elif self._initial_digest not in written_digests and not overwrite:
            raise UserError(
                f"{file} was edited, or was not written by predict. Choose another --output, or "
                "pass --overwrite. To apply your edits, rename the file and pass it as --overrides."
            )

    def start_run(self) -> None:
        super().start_run()
        if self.discards_journal:  # so that an interrupted run resumes, instead of restarting
            self._digests_file.unlink(missing_ok=True)
            self.file.unlink(missing_ok=True)
            self._initial_digest = None

    def finish_run(self, journal: Journal) -> None:
        def iter_remaining() -> Iterator[tuple[Path, Prediction]]:
            return (
                result
                for result in journal.read_results()
                if "error" in result[1] or not _is_deleted(result[0])
            )

        files.write_atomically(self._pending_file, serialize_csv(iter_remaining, self.file.parent))
        if self._hash_file() != self._initial_digest:
            raise UserError(
                f"{self.file} changed during the run, so it was not replaced; move it away."
            )
        digests = [self._initial_digest, hash_files([self._pending_file])]
        files.write_json(self._digests_file, digests)
        self._pending_file.replace(self.file)

    def _hash_file(self) -> str | None:
        has_content = self.file.exists() and self.file.stat().st_size > 0
        return hash_files([self.file]) if has_content else None


class StdoutSink(JsonlSink):
    """Prints each prediction immediately. It cannot resume."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory()
        super().__init__(Path(self._directory.name, "lines.jsonl"), overwrite=False)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with self._directory:
            yield

    def add_prediction(self, prediction: Prediction) -> None:
        print(json.dumps(prediction), flush=True)


def _is_deleted(image_path: Path) -> bool:
    """Returns True if `image_path` is missing and its parent directory is non-empty.

    An empty parent is treated as an unmounted volume.
    """
    parent = image_path.parent
    return not image_path.exists() and parent.is_dir() and any(parent.iterdir())


def create_sink(output: str, overwrite: bool) -> JsonlSink:
    """Returns the sink for the value of --output."""
    if output == STANDARD_OUTPUT:
        return StdoutSink()
    file = files.resolve_local_output_path(output, "output")
    is_resumed = get_origin_file(file).exists()
    if not (_OUTPUT_SUFFIX.fullmatch(file.suffix) or is_resumed):
        raise UserError(f"--output cannot be a {file.suffix} file; name a .csv or a .jsonl file.")
    return (CsvSink if file.suffix.lower() == ".csv" else JsonlSink)(file, overwrite)


def create_cache_sink(command: Iterable[object], overwrite: bool) -> JsonlSink:
    """Returns the sink for a `command` without --output, which journals to a private cache."""
    name = hash_json([str(part) for part in command])
    directory = cache_directory.prune_cache_directory("predictions")
    return JsonlSink(directory / f"{name}.jsonl", overwrite)
