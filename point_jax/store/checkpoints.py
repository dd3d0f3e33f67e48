"""A run's checkpoints: the latest two, and the best on validation.

The state is replicated on every device, so it is stored as plain arrays. One process writes
them and each reads them independently, so they do not depend on the device or process count.
"""

import logging
import operator
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from data_pipelines.errors import UserError
from data_pipelines.utils import files
from point_jax.store.model import compute_checksum
from point_jax.store.runs import CHECKPOINTS_DIRECTORY

_LOGGER = logging.getLogger(__name__)

_CHECKSUMS = "checksums"

_RETRY_DELAYS_SECONDS = (0, 1, 4)  # before each attempt to read a checkpoint
# TensorStore raises ValueError for everything. These statuses are failures of the system.
_TRANSIENT_STATUS = re.compile(
    r"\b(UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|PERMISSION_DENIED|"
    r"UNAUTHENTICATED|ABORTED|CANCELLED|INTERNAL): "
)

_get_validation_map = operator.itemgetter("mAP")


class CorruptCheckpointError(UserError):
    """A checkpoint's files are readable, but do not hold what was saved."""


class _Manager(ocp.CheckpointManager):
    """Tolerates corrupt metrics, on which Orbax's manager would fail to open the directory."""

    def __init__(self, directory: Path, options: ocp.CheckpointManagerOptions) -> None:
        self.corrupt_steps: set[int] = set()
        self._directory = directory
        super().__init__(str(directory), options=options)

    def metrics(self, step: int) -> Any:
        try:
            metrics = super().metrics(step)
        except ValueError:
            metrics = None
        if metrics is None and (self._directory / str(step) / "metrics").exists():
            self.corrupt_steps.add(step)
        return metrics


class Checkpoints:
    """A run's checkpoints, each with the model's `variables` and the `training` state."""

    def __init__(
        self,
        run_directory: Path,
        *,
        writable: bool = False,
        on_best: Callable[[Any], None] | None = None,
    ) -> None:
        """`on_best` is called in the background with the variables of each new best checkpoint."""
        self._directory = run_directory.resolve() / CHECKPOINTS_DIRECTORY
        self._on_best = on_best
        if writable:
            self._directory.mkdir(parents=True, exist_ok=True)
        best_policy = policies.BestN(
            get_metric_fn=_get_validation_map, n=1, keep_checkpoints_without_metrics=False
        )
        process = jax.process_index()  # Orbax must not wait for the others
        single_process = ocp.options.MultiprocessingOptions(process, {process})
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(2), best_policy]),
            best_fn=_get_validation_map,
            create=False,
            cleanup_tmp_directories=writable,
            enable_async_checkpointing=False,  # `_thread` saves, and computes checksums
            multiprocessing_options=single_process,
        )
        self._manager = _Manager(self._directory, options)
        self._thread = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._thread:
            self.wait_for_save()
        self._manager.close()

    @property
    def latest_step(self) -> int:
        """The step of the newest checkpoint, or 0 before the first."""
        return self._manager.latest_step() or 0

    @property
    def best_step(self) -> int:
        """The step with the best validation mAP, the later in a tie, or else the latest step."""
        return self._manager.best_step() or self.latest_step

    @property
    def best_map(self) -> float | None:
        """The best checkpoint's mAP on validation."""
        return (self._manager.metrics(self.best_step) or {}).get("mAP")

    @property
    def best_directory(self) -> Path:
        return self._directory / str(self.best_step)

    def save_checkpoint(
        self, step: int, variables: Any, training: Any, val_map: float | None = None
    ) -> None:
        """Copies the arrays to the host. A thread checks that they are finite, and writes them."""
        self.wait_for_save()
        trees = {"variables": variables, "training": training}
        copies = jax.tree.map(np.array, jax.device_get(trees))  # the next step donates the buffers
        self._pending_save = self._thread.submit(self._write_checkpoint, step, copies, val_map)

    def wait_for_save(self, *, only_if_done: bool = False) -> None:
        """Waits for any pending save, and raises its error if it failed."""
        if self._pending_save and (self._pending_save.done() or not only_if_done):
            pending_save, self._pending_save = self._pending_save, None
            pending_save.result()

    def restore_latest(self, variables: Any, training: Any) -> tuple[int, Any, Any]:
        """Restores the newest checkpoint that is not corrupt.

        Args:
            variables: A tree with the shapes and dtypes of the model's variables.
            training: The same for the optimizer's state.

        Returns:
            Its step, its variables and its training state.
        """
        *newer, oldest = sorted(self._manager.all_steps(), reverse=True)
        shapes = {"variables": variables, "training": training}
        for step in newer:
            try:
                return step, *self._restore_with_retries(step, **shapes)
            except CorruptCheckpointError:
                _LOGGER.warning(
                    f"{self._directory / str(step)} is corrupt; using the previous checkpoint."
                )
        return oldest, *self._restore_with_retries(oldest, **shapes)

    def restore_best(self) -> Any:
        """Returns the variables of the best checkpoint."""
        self.wait_for_save()
        if not self.best_step:
            raise UserError(f"{self._directory} holds no checkpoint yet; train the model first.")
        # A checkpoint with corrupt metrics may have been the best.
        step = min(self._manager.corrupt_steps, default=self.best_step)
        (variables,) = self._restore_with_retries(step, variables=None)
        return variables

    def archive_after(self, step: int) -> None:
        """Archives the checkpoints after `step`, and any with corrupt metrics, before resuming."""
        later = {other for other in self._manager.all_steps() if other > step}
        corrupt_steps = later | self._manager.corrupt_steps  # Orbax would delete the latter
        if not corrupt_steps:
            return
        directories = [self._directory / str(other) for other in corrupt_steps]
        archive_directory = files.archive_files(directories, self._directory.parent / "damaged")
        _LOGGER.info(f"Moved the corrupt checkpoints to {archive_directory}.")
        self._manager.corrupt_steps.clear()
        self._manager.reload()

    def _write_checkpoint(self, step: int, trees: dict[str, Any], val_map: float | None) -> None:
        for path, array in jax.tree.leaves_with_path(trees):
            if not np.isfinite(array).all():
                name = jax.tree_util.keystr(path, simple=True, separator="/")
                raise UserError(
                    f"Step {step} was not saved, as {name} is not finite. Start again in another "
                    "--workdir with a lower config.train.learning_rate."
                )
        checksums = {name: _compute_tree_checksum(tree) for name, tree in trees.items()}
        items = ocp.args.Composite(
            **{name: ocp.args.StandardSave(tree) for name, tree in trees.items()},
            **{_CHECKSUMS: ocp.args.JsonSave(checksums)},
        )
        metrics = None if val_map is None else {"mAP": val_map}
        try:
            self._manager.save(step, args=items, metrics=metrics, force=True)
        except Exception as error:  # TensorStore embeds the system's error in a long message
            causes = (text for text in map(os.strerror, range(133, 0, -1)) if text in str(error))
            cause = OSError(next(causes, str(error)[:400]))
            raise files.make_write_error(self._directory / str(step), cause) from error
        if self._on_best and self.best_step == step:
            self._on_best(trees["variables"])

    def _restore_with_retries(self, step: int, **shapes: Any) -> list[Any]:
        """Restores `step`, retrying after a failure. Corruption must be observed twice."""
        directory = self._directory / str(step)
        failures: list[Exception] = []
        for delay in _RETRY_DELAYS_SECONDS:
            if not all(map(_indicates_corruption, failures)):
                time.sleep(delay)
            try:
                return self._read_checkpoint(step, dict(shapes))
            except Exception as error:  # Orbax and TensorStore raise many types
                failures.append(error)
            if sum(map(_indicates_corruption, failures)) == 2:
                raise CorruptCheckpointError(
                    f"{directory} is corrupt, or does not match the run's config.json. Copy the "
                    "directory again, or delete this checkpoint to use another."
                ) from failures[-1]
        cause = f"{type(failures[-1]).__name__}: {failures[-1]}"[:300]
        raise UserError(
            f"{directory} could not be read ({cause}). Nothing was changed; check the disk or the "
            "network, and run the same command again."
        ) from failures[-1]

    def _read_checkpoint(self, step: int, shapes: dict[str, Any]) -> list[Any]:
        """Reads the items in `shapes`. For a value of None, the stored shapes are used."""
        if step in self._manager.corrupt_steps:
            raise ValueError("its metrics are lost")
        items: dict[str, Any] = {}
        for name, tree in shapes.items():
            if tree is None:
                directory = epath.Path(str(self._directory / str(step) / name))
                tree = ocp.StandardCheckpointHandler().metadata(directory).tree
            shapes[name] = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), tree)
            items[name] = ocp.args.StandardRestore(shapes[name])
        if (self._directory / str(step) / _CHECKSUMS).exists():  # format 1 has none
            items[_CHECKSUMS] = ocp.args.JsonRestore()
        restored = self._manager.restore(step, args=ocp.args.Composite(**items))
        for name, tree in shapes.items():
            if jax.tree.map(np.shape, restored[name]) != jax.tree.map(np.shape, tree):
                raise ValueError("its shapes differ")
            if _CHECKSUMS in items and restored[_CHECKSUMS][name] != _compute_tree_checksum(
                restored[name]
            ):
                raise ValueError("its checksum differs")
        return [restored[name] for name in shapes]


def _indicates_corruption(error: BaseException) -> bool:
    """Returns whether `error` means that files are missing or invalid, not just unreachable."""
    while error.__cause__:
        error = error.__cause__
    is_about_content = isinstance(error, ValueError | KeyError | FileNotFoundError)
    return is_about_content and not _TRANSIENT_STATUS.search(str(error))


def _compute_tree_checksum(tree: Any) -> int:
    return compute_checksum(jax.tree.leaves(tree))
