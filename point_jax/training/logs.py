"""Writes `metrics.jsonl` and the TensorBoard events."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2

from data_pipelines.utils import files, paths
from point_jax.training.resuming import METRICS_FILE

_UPLOAD_INTERVAL_SECONDS = 30  # a bucket cannot append, so each upload is the entire file


class MetricsWriter:
    """Continues the logs after `start_step`. It drops later lines, whose steps are repeated."""

    def __init__(self, directory: Path, start_step: int) -> None:
        self._file, self._uploaded_at = directory / METRICS_FILE, time.monotonic()
        self._lines = _read_lines_until(self._file, start_step)
        if self._file.exists():
            files.write_atomically(self._file, self._lines)
        self._tensorboard = _TensorBoardWriter(directory, start_step)

    def write_scalars(
        self, step: int, values: Mapping[str, Any], *, synthetic: bool, flush: bool
    ) -> None:
        """Logs one step's values. Without `flush`, the upload to a bucket may be deferred."""
        for name, value in values.items():
            if value is not None:
                tag = f"synthetic/{name}" if synthetic and name.startswith("val_") else name
                self._tensorboard.write_event(step, summary=summary.scalar(tag, value))
        line = {"step": step, **values} | ({"synthetic": True} if synthetic else {})
        text = json.dumps(line).encode() + b"\n"
        if paths.is_local(self._file):
            files.append_bytes(self._file, text)
        else:
            self._lines.append(text)
            if not flush and time.monotonic() - self._uploaded_at < _UPLOAD_INTERVAL_SECONDS:
                return
            files.write_atomically(self._file, self._lines)
            self._uploaded_at = time.monotonic()
        self._tensorboard.flush_events()

    def write_image(self, step: int, image: Image.Image) -> None:
        image_summary = summary.image("ranked", np.asarray(image), dataformats="HWC")
        self._tensorboard.write_event(step, summary=image_summary)

    def close(self) -> None:
        self._tensorboard.close()


class _TensorBoardWriter:
    """Writes events in the caller's thread. SummaryWriter's thread hangs on a full disk."""

    def __init__(self, directory: Path, start_step: int) -> None:
        self._directory = directory
        with self._translate_errors():
            self._writer = EventsWriter(str(directory / "events"))
        # Makes TensorBoard discard what an earlier attempt logged after `start_step`.
        self.write_event(
            start_step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        )

    def write_event(self, step: int, **content: Any) -> None:
        with self._translate_errors():
            self._writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))

    def flush_events(self) -> None:
        with self._translate_errors():
            self._writer.flush()

    def close(self) -> None:
        with self._translate_errors():
            self._writer.close()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise files.make_write_error(self._directory, error) from None


def _read_lines_until(file: Path, step: int) -> list[bytes]:
    """Returns the lines of the steps up to `step`, without any truncated line."""

    def is_retained(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and json.loads(line)["step"] <= step
        except (ValueError, KeyError, TypeError):
            return False

    return list(filter(is_retained, file.read_bytes().splitlines(True))) if file.exists() else []
