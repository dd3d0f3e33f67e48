"""The training loop, with periodic validation and checkpointing."""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import grain
import jax
from PIL import Image

from data_pipelines.datasets.batches import (
    CachedFeatures,
    ShardOptions,
    build_training_batches,
    prefetch_batches,
)
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.workers import choose_worker_count
from data_pipelines.errors import StoppedBySignal, UserError
from data_pipelines.inputs import Batch
from data_pipelines.utils.streams import raise_first_error
from point_jax import metrics
from point_jax.config import ModelSettings, TrainSettings
from point_jax.models.build import (
    Variables,
    build_model,
    get_abstract_variables,
    get_external_trunk_id,
    initialize_variables,
    strip_trunks,
)
from point_jax.rankers.base import RankerContext
from point_jax.rankers.point import PointRanker
from point_jax.rankers.point_settings import load_full_variables
from point_jax.runtime import distributed, parallel
from point_jax.scoring import visualization
from point_jax.scoring.evaluator import score_ranker
from point_jax.store.checkpoints import Checkpoints
from point_jax.store.model import StoredModel, write_model
from point_jax.store.runs import RunRecord
from point_jax.training.encoding import FrozenEncoder
from point_jax.training.logs import MetricsWriter
from point_jax.training.losses import LOSSES
from point_jax.training.monitor import Monitor
from point_jax.training.optimizer import build_optimizer, build_schedule, count_total_steps
from point_jax.training.resuming import check_no_trained_model
from point_jax.training.state import StateLayout, TrainState, create_train_state
from point_jax.training.step import build_step
from point_jax.training.stopping import StopRequest

_LOGGER = logging.getLogger(__name__)

_VISUALIZED_IMAGE_COUNT = 6


class Trainer:
    """Trains one run.

    Attributes:
        step_count: The length of the run.
        model: The Flax module.
        encoder: The encoder of a frozen feature extractor, which `run_steps` creates.
    """

    def __init__(self, record: RunRecord, dataset: Dataset, directory: Path) -> None:
        self._record = record
        self._config = record.config
        self._train_settings = TrainSettings(**record.config.train)
        self._dataset = dataset
        self._directory = directory
        image_count = len(dataset.get_split("train").labelled_indices)
        self.step_count = count_total_steps(self._train_settings, image_count)
        self._architecture = ModelSettings(**record.config.model)
        self.model = build_model(self._architecture, jax.default_backend(), parallel.AXIS)
        self.encoder: FrozenEncoder | None = None
        self._schedule = build_schedule(self._train_settings, image_count)
        self._optimizer = build_optimizer(
            self._train_settings, self._schedule, self.model.get_parameter_role
        )

    @functools.cached_property
    def _variable_shapes(self) -> Variables:
        return self._strip_external_trunk(get_abstract_variables(self.model))

    @functools.cached_property
    def _layout(self) -> StateLayout:
        return StateLayout(
            self._variable_shapes, self.model.get_parameter_role, jax.default_backend()
        )

    def restore_or_initialize(self, parent: StoredModel | None = None) -> tuple[int, TrainState]:
        """Returns the completed step count and the packed state. A new run copies `parent`."""
        with Checkpoints(self._directory) as checkpoints:
            if checkpoints.latest_step > self.step_count:
                raise UserError(
                    f"{self._directory} is at step {checkpoints.latest_step}, past the "
                    f"{self.step_count} requested. Raise config.train.steps, or choose another "
                    "--workdir."
                )
            if not checkpoints.latest_step:
                check_no_trained_model(self._directory)
                variables = self.create_initial_variables(parent)
                return 0, self._pack_onto_devices(create_train_state(variables, self._optimizer))
            create_state = functools.partial(create_train_state, optimizer=self._optimizer)
            shapes = jax.eval_shape(create_state, self._variable_shapes)
            step, variables, training = checkpoints.restore_latest(*shapes)
        _LOGGER.info(f"Resuming {self._directory} at step {step}")
        return step, self._pack_onto_devices(TrainState(variables, training))

    def run_steps(self, state: TrainState, start_step: int) -> None:
        """Runs the steps after `start_step`. On a signal, it saves and raises `StoppedBySignal`."""
        settings = self._train_settings
        loss = settings.own_loss or LOSSES[settings.loss]
        train_step = build_step(
            self.model, loss, self._optimizer, self._schedule, self._layout, settings.seed
        )
        cached_features = None
        if self.model.features.frozen_as:
            cached_features = self._encode_dataset(self._layout.unpack_variables(state.variables))
        dataset = self._build_batches(cached_features)[start_step : self.step_count]
        worker_count = self._count_workers(dataset, is_encoded=bool(cached_features))
        metrics_writer = (
            MetricsWriter(self._directory, start_step) if distributed.is_leader() else None
        )
        signal, step_metrics = 0, None
        with (
            StopRequest(distributed.all_gather, distributed.get_process_count()) as stop,
            Monitor(metrics_writer, settings, start_step, self.step_count, worker_count) as monitor,
            _Saver(self._directory, self._record, self._layout, start_step) as saver,
            prefetch_batches(dataset, worker_count, parallel.shard_batch) as batches,
        ):
            for step, batch in enumerate(monitor.time_batches(batches), start_step + 1):
                should_validate = step == self.step_count or step % settings.validate_every == 0
                # An interrupted validation saves the previous step, so that resuming repeats it.
                previous_state = (
                    parallel.copy_tree(state) if should_validate and saver.step < step - 1 else None
                )
                previous_metrics = step_metrics
                state, step_metrics = train_step(state, batch)
                jax.block_until_ready(previous_metrics)  # one step ahead keeps the device busy
                monitor.record_step(step_metrics)
                saver.raise_if_failed()
                signal = stop.poll_signal()
                if should_validate or signal or step % settings.checkpoint_every == 0:
                    monitor.wait_for_metrics()
                    try:
                        validation = (
                            self._run_validation(state, monitor, stop) if should_validate else {}
                        )
                    except UserError:
                        signal = stop.sync_signal()
                        if not signal:
                            raise
                        if previous_state:
                            saver.save_state(step - 1, previous_state)
                        break
                    monitor.log_metrics(validation, flush=True)
                    saver.save_state(step, state, validation.get("mAP"))
                if signal:
                    break
        if signal:
            raise StoppedBySignal(
                f"Stopped, with step {saver.step} saved. The same command resumes.", signal
            )

    def build_ranker(self, variables: Variables) -> PointRanker:
        """Returns a ranker of the dataset's labelled images."""
        feature_cache = self.encoder.feature_cache if self.encoder else None
        context = RankerContext(trained_on=self._record.to_trained_on())
        return PointRanker.from_config(
            self._config, variables, self._dataset.box_kind, feature_cache, context
        )

    def draw_examples(self, ranker: PointRanker) -> Image.Image:
        """Draws a few validation images with their rankings."""
        split = self._dataset.get_split("val")
        records = [split[index] for index in split.sample_evenly(_VISUALIZED_IMAGE_COUNT)]
        title = "Synthetic validation scenes" if self._dataset.synthetic else "Validation images"
        rankings = list(raise_first_error(ranker.rank_each(records)))
        return visualization.draw_ranking_grid(records, rankings, title)

    def create_initial_variables(self, parent: StoredModel | None) -> Variables:
        """Returns `parent`'s variables or new ones, without any external trunk."""
        if parent:
            stored = parent.info.settings["architecture"]
            trunk_settings = {
                name: stored[name] for name in ("frozen_stages", "weights") if name in stored
            }
            architecture = dataclasses.replace(self._architecture, **trunk_settings)
            variables = load_full_variables(architecture, parent.arrays)
        else:
            weights, seed = self._config.model.weights, self._train_settings.seed
            variables = initialize_variables(self.model, weights, seed)
        return self._strip_external_trunk(variables)

    def _strip_external_trunk(self, variables: Variables) -> Variables:
        """Returns `variables` without any trunk that the model only references on the hub."""
        external_trunk = get_external_trunk_id(self._architecture)
        return strip_trunks(self.model, variables) if external_trunk else variables

    def _encode_dataset(self, variables: Variables) -> CachedFeatures:
        """Encodes every labelled image, and returns the cache entries of the train split."""
        code_digests = self._record.to_model_info().own_code
        extractor_digests = [
            code for name, code in code_digests.items() if name != "model.own_relation"
        ]
        box_kind, chunk = self._dataset.box_kind, self._config.eval.chunk
        self.encoder = FrozenEncoder(
            self._architecture, variables, box_kind, chunk, extractor_digests
        )
        splits = self._dataset.splits
        if distributed.get_process_count() > 1:  # processes that share a cache share the work
            shard = slice(distributed.get_process_index(), None, distributed.get_process_count())
            with distributed.synchronize_errors():
                for split in splits.values():
                    self.encoder.encode_split(split, split.labelled_indices[shard])
        with distributed.synchronize_errors():
            cached_features = {
                name: self.encoder.encode_split(split, split.labelled_indices)
                for name, split in splits.items()
            }
        return cached_features["train"]

    def _run_validation(
        self, state: TrainState, monitor: Monitor, stop: StopRequest
    ) -> dict[str, Any]:
        ranker = self.build_ranker(self._layout.unpack_variables(state.variables))
        results = score_ranker(ranker, self._dataset, "val", lambda *_: stop.raise_if_signalled())
        monitor.log_message(metrics.format_summary(results))
        monitor.log_image(self.draw_examples(ranker))
        return results

    def _pack_onto_devices(self, state: TrainState) -> TrainState:
        # Packing on the host compiles nothing, and keeps a second copy off the device.
        return parallel.replicate_tree(self._layout.pack_state(jax.device_get(state)))

    def _build_batches(self, cached_features: CachedFeatures | None) -> grain.MapDataset[Batch]:
        """Returns this process's shard of each step's batch."""
        return build_training_batches(
            self._dataset.get_split("train"),
            self.model.features.transform(self._dataset.box_kind),
            batch_size=self._train_settings.batch_size,
            person_count=self._config.data.people,
            seed=self._train_settings.seed,
            shard=ShardOptions(
                parallel.get_local_device_count(),
                distributed.get_process_index(),
                distributed.get_process_count(),
            ),
            cached_features=cached_features,
        )

    def _count_workers(self, batches: grain.MapDataset[Batch], is_encoded: bool) -> int:
        """Returns `data.workers` or its default. Cached features need no worker processes."""
        process_count = distributed.count_colocated_processes()
        if self._config.data.workers is not None:
            return self._config.data.workers
        if jax.default_backend() == "cpu" or is_encoded or not len(batches):
            return 0
        batch_bytes = sum(array.nbytes for array in jax.tree.leaves(batches[0]))
        return choose_worker_count(batch_bytes, process_count)


class _Saver(contextlib.ExitStack):
    """Saves checkpoints and each best model, on the leader. `step` is the last saved step."""

    def __init__(
        self, directory: Path, record: RunRecord, layout: StateLayout, start_step: int
    ) -> None:
        super().__init__()
        self._layout = layout
        self.step = start_step
        self._checkpoints = None
        if distributed.is_leader():
            save_model = functools.partial(write_model, directory, record.to_model_info())
            self._checkpoints = self.enter_context(
                Checkpoints(directory, writable=True, on_best=save_model)
            )
            self._checkpoints.archive_after(start_step)

    def save_state(self, step: int, state: TrainState, val_map: float | None = None) -> None:
        self.step = step
        if self._checkpoints:
            self._checkpoints.save_checkpoint(step, *self._layout.unpack_state(state), val_map)

    def raise_if_failed(self) -> None:
        if self._checkpoints:
            self._checkpoints.wait_for_save(only_if_done=True)
