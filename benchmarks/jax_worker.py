"""The worker process that times a case in JAX."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import jax

import point_jax
from benchmarks.harness import Job, make_trial, serve_trials
from benchmarks.synthetic_images import write_ncaa_dataset
from benchmarks.workloads import Workload
from data_pipelines.datasets.batches import ShardOptions, build_training_batches
from data_pipelines.datasets.opening import open_dataset
from point_jax.config import ModelSettings, overridden
from point_jax.models.build import build_model
from point_jax.models.point import Point
from point_jax.runtime import compilation_cache, parallel
from point_jax.store.loading import load_stored_model
from point_jax.training import run as training
from point_jax.training.losses import LOSSES
from point_jax.training.optimizer import build_optimizer, build_schedule
from point_jax.training.state import StateLayout, create_train_state
from point_jax.training.step import build_step

HAS_ACCELERATOR = jax.default_backend() != "cpu"
BURST_SIZE = 10 if HAS_ACCELERATOR else 1


class JaxWorkload(Workload):
    def build_ranker(self) -> point_jax.Ranker:
        return point_jax.load(self.model, detector=self.detector, dtype=self.spec.dtype)

    def build_step_job(self) -> Job:
        model, config = self._build_module(), self.config.train
        schedule = build_schedule(config, image_count=1000)
        optimizer = build_optimizer(config, schedule, model.get_parameter_role)
        variables = load_stored_model(self.model).arrays
        layout = StateLayout(variables, model.get_parameter_role, jax.default_backend())
        step = build_step(model, LOSSES[config.loss], optimizer, schedule, layout)
        state = parallel.replicate_tree(layout.pack_state(create_train_state(variables, optimizer)))
        del variables
        batch = parallel.shard_batch(self.build_batch(model.features.transform("body")))
        losses = []

        def run_step() -> None:
            nonlocal state
            state, step_metrics = step(state, batch)
            losses.append(step_metrics.loss)

        run_trial = make_trial(run_step, lambda _: jax.block_until_ready(state), BURST_SIZE)
        return Job(run_trial, [] if self.config.model.dropout else [float(losses[0])])

    def build_infer_job(self) -> Job:
        model = self._build_module()
        prepare = jax.jit(model.optimize_for_inference, static_argnames="platform")
        variables = prepare(load_stored_model(self.model).arrays, jax.default_backend())
        batch = jax.device_put(self.build_batch(model.features.transform("body")))
        forward = jax.jit(model.apply)
        run_trial = make_trial(lambda: forward(variables, batch), jax.block_until_ready, BURST_SIZE)
        return Job(run_trial, forward(variables, batch).ravel().tolist())

    def build_train_job(self) -> Job:
        """Reads the throughput from a run's log, skipping the entry that includes compilation."""
        log_interval = 50 if HAS_ACCELERATOR else {"paper": 1, "fast": 10}[self.case.model]
        overrides = {
            "data.path": self._write_dataset(train=4 * self.case.image_count, val=1, test=1),
            "train": {
                "batch_size": self.case.image_count,
                "steps": 8 * log_interval,
                "log_every": log_interval,
            },
            "train.validate_every": 8 * log_interval,
        }
        run_directory = Path(tempfile.mkdtemp(dir=self.work_directory))
        training.train(overridden(self.config, overrides), run_directory)
        log_entries = map(
            json.loads, (run_directory / "metrics.jsonl").read_text().splitlines()[1:]
        )
        return Job(lambda: self.case.image_count / next(log_entries)["images_per_second"])

    def build_first_cold_job(self) -> Job:
        return Job(lambda: self._time_first_result(tempfile.mkdtemp(dir=self.work_directory)))

    def build_first_warm_job(self) -> Job:
        cache_directory = tempfile.mkdtemp(dir=self.work_directory)
        self._time_first_result(cache_directory)
        return Job(lambda: self._time_first_result(cache_directory))

    def build_input_job(self) -> Job:
        """Times the input pipeline's training batches, in one thread."""
        cv2.setNumThreads(0)
        batches = build_training_batches(
            open_dataset(self._write_dataset(train=4 * self.case.image_count)).get_split("train"),
            self._build_module().features.transform("body"),
            batch_size=3,
            person_count=self.case.person_count,
            seed=0,
            shard=ShardOptions(parallel.get_local_device_count()),
        )
        return Job(
            make_trial(
                lambda: [len(batches[index].mask) for index in range(self.case.image_count // 3)]
            )
        )

    def _time_first_result(self, cache_directory: str) -> float:
        """Returns the wall time of a new Python process that ranks one image."""
        from huggingface_hub.constants import HF_HOME

        load_call = f"point_jax.load({self.model!r}, detector={self.detector!r})"
        code = f"import point_jax; {load_call}.rank({str(self.make_record().image)!r})"
        environment = os.environ | {"XDG_CACHE_HOME": cache_directory, "HF_HOME": HF_HOME}
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)
        return time.perf_counter() - start

    def _build_module(self) -> Point:
        settings = ModelSettings(**self.config.model.to_dict() | {"dtype": self.spec.dtype})
        return build_model(settings, jax.default_backend(), parallel.AXIS)

    def _write_dataset(self, **split_sizes: int) -> str:
        return write_ncaa_dataset(self.case, self.work_directory, split_sizes)


if __name__ == "__main__":
    compilation_cache.enable_cache()
    serve_trials(lambda spec: getattr(JaxWorkload(spec), f"build_{spec.case.kind}_job")())
