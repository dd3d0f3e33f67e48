"""A complete run: starts or resumes, trains, and evaluates the test split once."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from data_pipelines.datasets.dataset import Dataset
from data_pipelines.errors import UserError
from data_pipelines.utils import files
from point_jax import metrics
from point_jax.config import validate_config
from point_jax.runtime import compilation_cache, devices, distributed
from point_jax.scoring.evaluator import (
    build_results,
    find_unseen_test_images,
    open_distributed_dataset,
    score_images,
)
from point_jax.store.checkpoints import Checkpoints
from point_jax.store.model import StoredModel, write_model
from point_jax.store.runs import RECORD_FILE, SPLIT_OVERRIDES_FILE, RunRecord, write_record
from point_jax.training import fine_tuning, resuming
from point_jax.training.loop import Trainer
from point_jax.training.resuming import EXAMPLES_FILE, RESULTS_FILE
from point_jax.training.sources import hash_sources

_LOGGER = logging.getLogger(__name__)


__all__ = ["train"]


def train(config: ConfigDict, folder: Path) -> dict[str, Any]:
    """Runs the `train` command. In a multi-process job, every process must call it.

    Args:
        config: The data, model and training settings.
        folder: The run's directory. If it has checkpoints, the run resumes from the latest.

    Returns:
        The results on the test split.

    Raises:
        UserError: The config or the data is invalid, or `folder` holds a different run.
    """
    validate_config(config)
    directory = files.resolve_output_path(folder)
    compilation_cache.enable_cache()
    with distributed.synchronize_errors():
        stored_splits = resuming.read_run_splits(directory)
    dataset = open_distributed_dataset(config.data.path, config.data, stored_splits)
    for split in ("train", "val", "test"):
        dataset.get_split(split)  # fails now if a split is missing, instead of after training

    with contextlib.ExitStack() as stack:
        # Every process reads the directory before the leader changes it.
        with distributed.synchronize_errors():
            record, parent = _build_record(config, dataset, directory)
            trainer = Trainer(record, dataset, directory)
            previous_results = _read_previous_results(directory)
            is_finished = previous_results.get("steps") == trainer.step_count
            start_step = -1
            if not is_finished:
                if distributed.is_leader():
                    stack.enter_context(files.acquire_lock(directory / ".lock", directory))
                start_step, state = trainer.restore_or_initialize(parent)
            del parent
        if len(set(distributed.all_gather(start_step))) > 1:
            raise _make_unshared_error(directory)
        if is_finished:
            _LOGGER.info(f"{directory} is finished; these are its results.")
            return previous_results

        _write_run_files(directory, record, dataset, previous_results)
        _LOGGER.info(devices.describe_devices(config.train.batch_size))
        trainer.run_steps(state, start_step)
        del state
        distributed.all_gather(None)  # a barrier, after which the last checkpoint exists
        results = _evaluate_best_model(trainer, record, dataset, directory)
    _LOGGER.info(f"Wrote the model, {RESULTS_FILE} and {EXAMPLES_FILE} to {directory}")
    return results


def _build_record(
    config: ConfigDict, dataset: Dataset, directory: Path
) -> tuple[RunRecord, StoredModel | None]:
    """Returns the run's record, validated against `directory`, and any parent model."""
    config, parent_digests = fine_tuning.inherit_from_parent(config, dataset.box_kind, directory)
    config = fine_tuning.resolve_anchor(config, dataset.get_split("train"), directory)
    sources = hash_sources(config, dataset, "point")
    parent = fine_tuning.load_parent_model(config, directory)
    if parent:
        sources[fine_tuning.PARENT_KEY] = parent.fingerprint
    image_digests = dataset.get_train_val_digests() | parent_digests
    record = RunRecord(config, dataset.box_kind, dataset.digest, image_digests, sources)
    record = resuming.validate_resume(directory, record, dataset.excluded_counts)
    find_unseen_test_images(record.to_trained_on(), dataset)  # raises now if there are none
    return record, parent


def _write_run_files(
    directory: Path, record: RunRecord, dataset: Dataset, previous_results: dict[str, Any]
) -> None:
    with distributed.synchronize_errors():
        if distributed.is_leader():
            files.write_json(directory / SPLIT_OVERRIDES_FILE, dataset.split_overrides)
            write_record(directory, record)
            if previous_results:  # the results of a shorter run
                archive_file = directory / f"results-{previous_results['steps']}-steps.json"
                files.write_json(archive_file, previous_results)
                (directory / RESULTS_FILE).unlink()
    with distributed.synchronize_errors():
        if not (directory / RECORD_FILE).exists():
            raise _make_unshared_error(directory)


def _evaluate_best_model(
    trainer: Trainer, record: RunRecord, dataset: Dataset, directory: Path
) -> dict[str, Any]:
    with distributed.synchronize_errors(), Checkpoints(directory) as checkpoints:
        variables = checkpoints.restore_best()
        metadata = {"best_step": checkpoints.best_step, "val_mAP": checkpoints.best_map}
    ranker = trainer.build_ranker(variables)
    image_results, notes = score_images(ranker, dataset, "test")
    results = build_results(image_results, dataset, "test", notes)
    results |= metadata | {"steps": trainer.step_count}
    with distributed.synchronize_errors():
        parent = fine_tuning.load_parent_model(record.config, directory)
    if all(distributed.all_gather(parent is not None)):
        parent_ranker = trainer.build_ranker(trainer.create_initial_variables(parent))
        parent_results, _ = score_images(parent_ranker, dataset, "test")
        comparison = metrics.compare_results(image_results, parent_results)
        results["parent"] = {"model": record.config.train.init_from} | comparison
    if distributed.is_leader():
        # The loop has written it already, except after an interruption or in an earlier format.
        write_model(directory, record.to_model_info(), variables)
        files.write_image(directory / EXAMPLES_FILE, trainer.draw_examples(ranker))
        files.write_json(directory / RESULTS_FILE, results)
    return results


def _read_previous_results(directory: Path) -> dict[str, Any]:
    file = directory / RESULTS_FILE
    if not file.exists():
        return {}
    try:
        results = json.loads(file.read_bytes())
        return results | {"steps": int(results["steps"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{file} was not written by this run; move it away, and it is regenerated."
        ) from None


def _make_unshared_error(directory: Path) -> UserError:
    return UserError(
        f"The processes do not see the same {directory}. Give --workdir a gs:// path, or one on a "
        "disk that they share."
    )
