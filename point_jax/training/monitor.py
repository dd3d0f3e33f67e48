"""Displays a run's progress and logs mean metrics, without blocking the device."""

import collections
import logging
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import jax
from PIL import Image

from data_pipelines.errors import UserError
from data_pipelines.inputs import Batch
from data_pipelines.utils.progress import create_progress_bar
from point_jax.config import TrainSettings
from point_jax.training.input_wait import InputWaitTimer
from point_jax.training.logs import MetricsWriter
from point_jax.training.step import StepMetrics

_LOGGER = logging.getLogger(__name__)

# Input waits are reported above this total, and this fraction of one logging interval.
_MIN_WAIT_SECONDS, _MIN_WAIT_FRACTION = 5, 0.2


class Monitor:
    """Queues each step's metrics at dispatch, and reads them once the device has finished.

    Without a terminal, log lines replace the progress bar.
    """

    def __init__(
        self,
        metrics_writer: MetricsWriter | None,
        config: TrainSettings,
        start_step: int,
        step_count: int,
        worker_count: int = 0,
    ) -> None:
        self._config = config
        self._metrics_writer = metrics_writer
        self._step_count = step_count
        bar_format = "{l_bar}{bar}| {n}/{total} [{elapsed}, {remaining} left{postfix}]"
        self._bar = create_progress_bar(
            "Training", step_count, initial=start_step, leave=True, bar_format=bar_format
        )
        self._pending: collections.deque[tuple[StepMetrics, Future[float]]] = collections.deque()
        self._step = start_step  # the last step whose metrics were read
        self._window: list[StepMetrics] = []  # read, but not yet logged
        self._window_start = self._window_end = time.perf_counter()
        self._consecutive_skips = 0
        self._worker_count = worker_count
        self._input_timer = InputWaitTimer()
        self._window_wait_seconds = self._total_wait_seconds = 0.0
        self._has_reported_wait = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._input_timer.shutdown(wait=False, cancel_futures=True)
        self._bar.close()
        if self._metrics_writer:
            self._metrics_writer.close()

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, and times the waits for them."""
        return self._input_timer.time_batches(batches)

    def record_step(self, step_metrics: StepMetrics) -> None:
        """Queues a step's metrics, and reads those that are ready, without blocking."""
        self._pending.append((step_metrics, self._input_timer.record_step(step_metrics.is_finite)))
        # The newest stays queued for `wait_for_metrics`, so that its line can include a validation.
        while len(self._pending) > 1 and self._pending[0][0].is_finite.is_ready():  # type: ignore[attr-defined]
            self._read_next_step()

    def wait_for_metrics(self) -> None:
        """Blocks until all queued steps finish. The caller must then call `log_metrics`."""
        while self._pending:
            self._read_next_step()

    def log_metrics(
        self, validation: Mapping[str, Any] | None = None, *, flush: bool = False
    ) -> None:
        """Logs the means over the steps since the previous call, with any `validation` results."""
        values = self._compute_means()
        if validation:
            values |= {f"val_{name}": validation[name] for name in ("mAP", "rank1")}
        synthetic = bool(validation and validation["synthetic"])
        if self._metrics_writer:
            self._metrics_writer.write_scalars(self._step, values, synthetic=synthetic, flush=flush)
        if self._bar.disable and values["loss"] is not None:
            self.log_message(
                f"loss {values['loss']:.3f}, {values['images_per_second']:.3g} images/s"
            )
        self._report_input_wait(values["input_wait"] or 0)
        self._window.clear()
        self._window_wait_seconds = 0
        self._window_start = time.perf_counter()

    def log_image(self, image: Image.Image) -> None:
        if self._metrics_writer:
            self._metrics_writer.write_image(self._step, image)

    def log_message(self, message: str) -> None:
        _LOGGER.info(f"Step {self._step} of {self._step_count}: {message}")

    def _read_next_step(self) -> None:
        device_metrics, wait_seconds = self._pending.popleft()
        step_metrics = jax.device_get(device_metrics)
        self._window_wait_seconds += wait_seconds.result()
        self._total_wait_seconds += wait_seconds.result()
        self._step += 1
        self._window.append(step_metrics)
        self._window_end = time.perf_counter()
        self._consecutive_skips = 0 if step_metrics.is_finite else self._consecutive_skips + 1
        self._bar.set_postfix_str(
            f"loss {step_metrics.loss:.3f}, {self._compute_throughput():.3g} images/s", False
        )
        self._bar.update()
        if self._consecutive_skips == 1:
            self.log_message("the loss or the update is not finite, so the step is skipped.")
        if self._consecutive_skips >= self._config.max_skipped_steps:
            self.log_metrics(flush=True)
            raise UserError(
                f"Training stopped at step {self._step}: {self._consecutive_skips} steps in a row "
                "were not finite. None of them reached the weights or a checkpoint. Start again "
                "in another --workdir with a lower config.train.learning_rate."
            )
        if self._pending and self._step % self._config.log_every == 0:
            self.log_metrics()

    def _report_input_wait(self, wait_fraction: float) -> None:
        is_high = (
            wait_fraction > _MIN_WAIT_FRACTION and self._total_wait_seconds > _MIN_WAIT_SECONDS
        )
        if is_high and not self._has_reported_wait:
            self._has_reported_wait = True
            self.log_message(
                f"the devices waited for input {wait_fraction:.0%} of the time, with "
                f"{self._worker_count} workers. If cores are idle, raise --config.data.workers; "
                "otherwise use more cores, or scale down the dataset's images."
            )

    def _compute_throughput(self) -> float:
        return len(self._window) * self._config.batch_size / (self._window_end - self._window_start)

    def _compute_means(self) -> dict[str, float | None]:
        finite = [step_metrics for step_metrics in self._window if step_metrics.is_finite]
        means = {
            name: statistics.fmean(getattr(step_metrics, name) for step_metrics in finite)
            if finite
            else None
            for name in ("loss", "gradient_norm")
        }
        window_seconds = self._window_end - self._window_start
        return means | {
            "learning_rate": float(self._window[-1].learning_rate),
            "images_per_second": self._compute_throughput(),
            "input_wait": min(self._window_wait_seconds / window_seconds, 1),
            "skipped_steps": len(self._window) - len(finite),
        }
