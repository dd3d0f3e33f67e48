"""Measures how long a checkpoint of the paper's model blocks the training loop.

python -m benchmarks.saving
"""

import statistics
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.workloads import make_random_config
from point_jax.config import ModelSettings
from point_jax.models.build import build_model, initialize_variables
from point_jax.runtime import parallel
from point_jax.store.checkpoints import Checkpoints
from point_jax.training.state import TrainState


def main() -> None:
    config = make_random_config("ncaa")
    variables = initialize_variables(
        build_model(ModelSettings(**config.model)), config.model.weights, seed=0
    )
    # SGD's momentum has the size and the entropy of the parameters.
    state = parallel.replicate_tree(TrainState(variables, {"optimizer": variables["params"]}))
    blocking_seconds, total_seconds = [], []
    with (
        tempfile.TemporaryDirectory() as checkpoint_directory,
        Checkpoints(Path(checkpoint_directory), writable=True) as checkpoints,
    ):
        for step in range(1, 6):
            # JAX caches an array's host copy.
            state_copy = jax.block_until_ready(parallel.copy_tree(state))
            start = time.perf_counter()
            checkpoints.save_checkpoint(step, *state_copy)
            blocking_seconds.append(time.perf_counter() - start)
            checkpoints.wait_for_save()
            total_seconds.append(time.perf_counter() - start)
    megabytes = sum(array.nbytes for array in jax.tree.leaves(state)) / 1e6
    print(
        f"A checkpoint of {megabytes:.0f} MB holds the loop for "
        f"{statistics.median(blocking_seconds):.2f} s, and is on disk after "
        f"{statistics.median(total_seconds):.1f} s (medians of 5)."
    )


if __name__ == "__main__":
    main()
