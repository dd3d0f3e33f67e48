"""End-to-end training tests of a tiny model, on four devices with a batch size of three."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, load_jsonl, make_scene_entries, write_dataset

import point_jax
from data_pipelines.errors import UserError
from point_jax.config import overridden
from point_jax.scoring import evaluator
from point_jax.scoring.evaluator import evaluate
from point_jax.store.checkpoints import Checkpoints
from point_jax.training import run
from point_jax.training.logs import MetricsWriter
from point_jax.training.monitor import Monitor
from point_jax.training.run import train
from point_jax.training.step import StepMetrics

pytestmark = pytest.mark.slow


def list_checkpoint_steps(directory):
    return sorted(int(path.name) for path in (directory / "checkpoints").iterdir())


def load_best_variables(directory):
    return point_jax.load(directory).variables


def test_train_writes_metrics_results_and_checkpoints(finished_run, small_dataset):
    lines = load_jsonl(finished_run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6, 7]
    assert np.isfinite([line["loss"] for line in lines]).all()
    validations = {line["step"]: line["val_mAP"] for line in lines if "val_mAP" in line}
    assert list(validations) == [3, 6, 7]

    results = json.loads((finished_run / "results.json").read_text())
    assert validations[results["best_step"]] == max(validations.values())
    assert list_checkpoint_steps(finished_run) == sorted({results["best_step"], 6, 7})
    assert results["images"] == 5
    assert evaluate(str(small_dataset), model=str(finished_run)).items() <= results.items()
    (events,) = finished_run.glob("events.out.tfevents.*")
    assert all(tag in events.read_bytes() for tag in (b"loss", b"val_mAP", b"ranked", b"PNG"))


def test_checkpoints_retain_latest_two_and_best(tmp_path):
    for step, val_map in enumerate([40.0, 70.0, None, 60.0, None, 10.0], 1):
        with Checkpoints(tmp_path, writable=True) as checkpoints:  # reopened, as in a resumed run
            checkpoints.save_checkpoint(
                step, {"w": np.full(2, step, np.float32)}, {"n": np.zeros(1)}, val_map
            )
    assert list_checkpoint_steps(tmp_path) == [2, 5, 6]
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.restore_best()["w"].tolist() == [2, 2]


def test_train_resumes_bit_exactly_after_interrupt(run_config, finished_run, tmp_path, monkeypatch):
    save, score, scored_splits = Checkpoints.save_checkpoint, evaluator.score_images, []

    def save_or_interrupt(self, step, *rest):
        if step == 6:
            raise KeyboardInterrupt
        save(self, step, *rest)

    for module in (run, evaluator):
        monkeypatch.setattr(
            module,
            "score_images",
            lambda *args, **kwargs: scored_splits.append(args[2]) or score(*args, **kwargs),
        )
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save_checkpoint", save_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(run_config, tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')

    results = train(run_config, tmp_path)

    assert train(run_config, tmp_path) == results
    assert scored_splits == ["val", "val", "val", "val", "test"]
    assert results == json.loads((finished_run / "results.json").read_text())
    resumed, uninterrupted = (
        load_jsonl(directory / "metrics.jsonl") for directory in (tmp_path, finished_run)
    )
    assert [(line["step"], line["loss"]) for line in resumed] == [
        (line["step"], line["loss"]) for line in uninterrupted
    ]
    assert_trees_close(
        *(load_best_variables(directory) for directory in (tmp_path, finished_run)), 0
    )


def test_train_extends_finished_run(run_config, finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    assert train(overridden(run_config, {"train.steps": 8}), directory)["steps"] == 8
    assert (directory / "results-7-steps.json").read_text() == (
        finished_run / "results.json"
    ).read_text()
    assert [line["step"] for line in load_jsonl(directory / "metrics.jsonl")] == list(range(1, 9))


def test_train_rejects_directory_of_different_run(run_config, finished_run, tmp_path):
    other_data = write_dataset(
        tmp_path, {split: make_scene_entries(split, 2) for split in ("train", "val", "test")}
    )
    before = {file: file.read_bytes() for file in finished_run.glob("*.json*")}
    for change, message in [
        ({"train.seed": 1}, r"config\.train\.seed was 0 and is now 1"),
        ({"data.path": str(other_data)}, "annotations are not those"),
        ({"train.steps": 3}, "past the 3 requested"),
    ]:
        with pytest.raises(UserError, match=message):
            train(overridden(run_config, change), finished_run)
    assert before == {file: file.read_bytes() for file in before}
    run_without_checkpoints = shutil.copytree(
        finished_run, tmp_path / "tidied", ignore=lambda *_: ["checkpoints"]
    )
    with pytest.raises(UserError, match="holds a different run"):
        train(overridden(run_config, {"train.seed": 1}), run_without_checkpoints)
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match=r"holds results\.json but no run"):
        train(run_config, tmp_path)


def test_train_stops_after_consecutive_non_finite_steps(run_config, tmp_path):
    diverging = {"learning_rate": 1e9, "steps": 40, "max_skipped_steps": 3, "validate_every": 40}
    config = overridden(run_config, {"train": diverging})
    with pytest.raises(UserError, match="3 steps in a row were not finite"):
        train(config, tmp_path)
    assert load_jsonl(tmp_path / "metrics.jsonl")[-1]["loss"] is None
    variables = load_best_variables(tmp_path)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables))
    assert not (tmp_path / "results.json").exists()


def test_monitor_reads_only_ready_metrics(run_config, tmp_path):
    class FakeFlag:
        ready = False

        def is_ready(self):
            return self.ready

    flag = FakeFlag()
    with Monitor(
        MetricsWriter(tmp_path, 0), run_config.train, start_step=0, step_count=9
    ) as monitor:
        for _ in range(5):
            monitor.record_step(StepMetrics(1.0, 1.0, 1.0, flag))
        assert not (tmp_path / "metrics.jsonl").exists()
        flag.ready = True
        monitor.record_step(StepMetrics(1.0, 1.0, 1.0, flag))
        assert len(load_jsonl(tmp_path / "metrics.jsonl")) == 5


def test_checkpoints_reject_non_finite_weights(tmp_path):
    with Checkpoints(tmp_path, writable=True) as checkpoints:
        checkpoints.save_checkpoint(1, {"kernel": np.ones(2)}, {"updates": np.int32(1)})
        checkpoints.save_checkpoint(2, {"kernel": np.array([1, np.inf])}, {"updates": np.int32(2)})
        with pytest.raises(UserError, match="variables/kernel is not finite"):
            checkpoints.wait_for_save()
    assert list_checkpoint_steps(tmp_path) == [1]
