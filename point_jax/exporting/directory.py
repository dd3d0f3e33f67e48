"""Writes a model as a directory that is ready to share: its two files and a model card."""

from pathlib import Path

import jax

from data_pipelines.datasets import synthetic
from data_pipelines.datasets.synthetic import SYNTHETIC_MODEL_WARNING
from data_pipelines.utils import files
from point_jax.store import custom_modules
from point_jax.store.loading import load_stored_model
from point_jax.store.model import FORMAT_VERSION, StoredModel, check_is_new, write_model

_SCORE_DESCRIPTIONS = {
    "sigmoid": "A score is the probability that the person is important.",
    "softmax": "The scores of an image's people sum to 1.",
}
_MODEL_CARD_TEMPLATE = """\
---
library_name: point_jax
tags:
- important-people-detection
- jax
---

# A point_jax model

Given an image and the {box_kind} boxes of the people in it, this model says who matters most.

```python
import point_jax

ranker = point_jax.load("hf://USER/NAME"{config})  # or this directory
ranking = ranker.rank("photo.jpg", [[40, 30, 120, 260], [200, 50, 290, 270]])
print(ranking.ranks, ranking.scores)
```

Boxes are left, top, right and bottom, in pixels.

{details}
"""


def export_directory(model: str, directory: Path) -> None:
    """Copies a model of any format into a new directory, in the current format."""
    check_is_new(directory)
    stored = load_stored_model(model)
    write_model(directory, stored.info, stored.arrays)
    files.write_text(directory / "README.md", _format_model_card(stored))


def _format_model_card(stored: StoredModel) -> str:
    info = stored.info
    architecture = info.settings.get("architecture", {})
    is_custom = bool(custom_modules.get_stored_descriptions(architecture))
    weight_count = sum(array.size for array in jax.tree.leaves(stored.arrays))
    details = [
        f"Its method is `{info.method}`, with {weight_count:,} weights, in model format "
        f"{FORMAT_VERSION}."
    ]
    if is_custom:
        details.append(
            "It has custom modules, so loading it needs the config file that defines them."
        )
    elif architecture:
        details.append(
            f"It has `{architecture['features']}` features on a `{architecture['trunk']}`."
        )
    if "weights" in architecture:
        details.append(f"Its frozen trunk is downloaded from `{architecture['weights']}`.")
    activation = info.settings.get("scores", "")
    details.append(_SCORE_DESCRIPTIONS.get(activation, "A higher score is more important."))
    if info.trained_on.annotations == synthetic.DIGEST:
        details.append(SYNTHETIC_MODEL_WARNING)
    elif info.trained_on.photos:
        details.append(
            f"It was trained and validated on {len(info.trained_on.photos):,} images. It holds "
            "their digests, so that none is later scored as a test image."
        )
    details += info.settings.get("notes", [])
    details.append("Importance means whatever the labels of its training data meant by it.")
    return _MODEL_CARD_TEMPLATE.format(
        box_kind=info.box_kind,
        config=', config="mine.py"' if is_custom else "",
        details="\n".join(f"- {detail}" for detail in details),
    )
