"""Evaluates the `clarity` in an output of `predict` against a CSV's `clarity` column.

python -m benchmarks.clarity --predictions=ranked.jsonl --data=people.csv
"""

import csv
import json
from pathlib import Path

import numpy as np
from absl import flags
from sklearn.metrics import roc_auc_score

from point_jax.cli import runner
from point_jax.experiments import markdown
from point_jax.predicting.journal import read_base_directory
from recipes.shipped import CLARITY_TARGETS

FLAGS = flags.FlagValues()
flags.DEFINE_string("predictions", None, "The output of predict.", FLAGS)
flags.DEFINE_string("data", None, "A CSV whose clarity is clear, weak or none.", FLAGS)


def main() -> None:
    labels_path, predictions_path = Path(FLAGS.data), Path(FLAGS.predictions)
    with labels_path.open() as stream:
        labels = {
            (labels_path.parent / row["image"]).resolve(): row["clarity"]
            for row in csv.DictReader(stream)
        }
    predictions = [json.loads(text) for text in predictions_path.read_text().splitlines()]
    image_paths = [
        (read_base_directory(predictions_path) / prediction["image"]).resolve()
        for prediction in predictions
    ]
    predicted = np.array([prediction["clarity"] for prediction in predictions])
    targets = np.array([CLARITY_TARGETS[labels[image_path]] for image_path in image_paths])

    binary_indices = np.flatnonzero(targets != CLARITY_TARGETS["weak"])
    bootstrap_samples = np.random.default_rng(0).choice(binary_indices, (2000, len(binary_indices)))
    auc, *bootstrap_aucs = (
        roc_auc_score(targets[indices], predicted[indices])
        for indices in (binary_indices, *bootstrap_samples)
    )
    low, high = np.percentile(bootstrap_aucs, [2.5, 97.5])
    print(
        f"AUC of clear against none: {auc:.3f} ({low:.3f} to {high:.3f}), {len(binary_indices)} "
        "images\n"
    )

    bin_indices = np.minimum(predicted * 4, 3).astype(int)
    rows = []
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        means = (f"{values[in_bin].mean():.2f}" for values in (predicted, targets))
        rows.append([f"{bin_index / 4} to {(bin_index + 1) / 4}", in_bin.sum(), *means])
    print(markdown.format_table(["Clarity", "Photos", "Mean clarity", "Mean label"], rows))


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["predictions", "data"])
