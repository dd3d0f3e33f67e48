"""The model, images and batch of a case, which the JAX and PyTorch workers share.

python -m benchmarks.workloads CONFIG DIR    saves a config's model with random weights
"""

import abc
import sys
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from benchmarks.cases import CONFIG_NAMES
from benchmarks.harness import Job, WorkerSpec, make_trial
from benchmarks.synthetic_images import generate_boxes, write_noise_image, write_portraits_image
from data_pipelines import images
from data_pipelines.inputs import Batch, Transform, stack_padded_by_name
from data_pipelines.records import Record
from point_jax.config import ModelSettings, overridden
from point_jax.configs import read_config
from point_jax.models.build import build_model, initialize_variables
from point_jax.rankers.base import Ranker
from point_jax.rankers.point_settings import build_stored_settings
from point_jax.store.model import ModelInfo, write_model


class Workload(abc.ABC):
    """Subclasses implement `build_ranker`, and `build_{kind}_job` for each further case kind."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec, self.case = spec, spec.case
        self.work_directory = Path(spec.work_directory)
        name = self.case.model
        self.model = name if self.case.is_shipped else str(self.work_directory / name)
        self.config = make_random_config(CONFIG_NAMES.get(name, "dino"))
        self.detector = spec.face_detector if name == "faces" else None

    @abc.abstractmethod
    def build_ranker(self) -> Ranker: ...

    def build_rank_job(self) -> Job:
        ranker, record = self.build_ranker(), self.make_record()
        return Job(make_trial(lambda: ranker.rank(record.image, record.boxes)))

    def build_rank_many_job(self) -> Job:
        ranker, records = self.build_ranker(), [self.make_record()] * self.case.image_count
        run_trial = make_trial(lambda: list(ranker.rank_many(records)))
        return Job(run_trial, next(ranker.rank_many(records)).logits.tolist())

    def make_record(self) -> Record:
        """Returns the input.

        It has no boxes for a shipped model, so that detection is timed too.
        """
        if self.case.is_shipped:
            return Record(write_portraits_image(self.case, self.work_directory), None)  # type: ignore[arg-type]
        return Record(write_noise_image(self.case, self.work_directory), generate_boxes(self.case))

    def build_batch(self, transform: Transform) -> Batch:
        loaded = images.load_image(self.make_record(), transform.scale_needed)
        rng = np.random.default_rng(0)
        rows = [transform(loaded.pixels, loaded.boxes, rng) for _ in range(self.case.image_count)]
        shape = (self.case.image_count, self.case.person_count)
        people = stack_padded_by_name([row.people for row in rows], *shape)
        return Batch(
            images=stack_padded_by_name([row.image for row in rows], len(rows)),
            people=people | {"seed": rng.integers(2**32, size=shape, dtype=np.uint32)},
            mask=np.ones(shape, bool),
            labels=np.indices(shape)[1] == 0,
        )


def make_random_config(name: str) -> ConfigDict:
    """Returns the config `name` with random weights, which do not affect the timing."""
    return overridden(read_config(name), {"model.weights": "random"})


def save_model(name: str, model_directory: Path) -> None:
    config = make_random_config(name)
    variables = initialize_variables(build_model(ModelSettings(**config.model)), "random", seed=0)
    write_model(
        model_directory, ModelInfo("point", "body", build_stored_settings(config)), variables
    )


if __name__ == "__main__":
    save_model(sys.argv[1], Path(sys.argv[2]))
