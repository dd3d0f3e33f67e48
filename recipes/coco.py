"""Downloads the photos of the coco set, and writes them with their labels as a dataset.

python -m recipes.coco --output=DIR

Running the same command again downloads only the missing photos. docs/results.md credits the data.
"""

import csv
import http.client
import io
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags
from PIL import Image

from data_pipelines.errors import PhotoError, UserError
from data_pipelines.utils import files
from data_pipelines.utils.prefetch import map_in_threads
from data_pipelines.utils.progress import create_progress_bar
from point_jax.cli import runner

LABELS_PATH = Path(__file__).with_name("coco.csv")
SOURCES_PATH = Path(__file__).with_name("coco_sources.csv")
_MIRRORS = [f"http://images.cocodataset.org/{split}2017" for split in ("train", "val")]
# The labelled copies were stored as small squares, and then resized to their true shape.
_SQUARE_SIZE, _LONGER_SIDE, _QUALITY = (256, 256), 384, 85
_MAX_ASPECT_ERROR = 0.02
_TIMEOUT_SECONDS, _MAX_BYTES = 60, 50 * 10**6

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "The directory for people.csv and images/.", FLAGS)
flags.DEFINE_list("mirrors", _MIRRORS, "Where to find a photo that Flickr no longer has.", FLAGS)


def main() -> None:
    write_dataset(Path(FLAGS.output), LABELS_PATH, SOURCES_PATH, FLAGS.mirrors)
    print(f"The dataset is in {FLAGS.output}.")


def write_dataset(
    directory: Path, labels_path: Path, sources_path: Path, mirrors: Sequence[str]
) -> None:
    """Downloads the missing photos. The labels are written only once every photo is present."""
    table, labels = directory / "people.csv", labels_path.read_bytes()
    if table.exists() and table.read_bytes() != labels:
        raise UserError(f"{table} is another table; choose another --output.")
    with sources_path.open(encoding="utf-8") as stream:
        missing = [row for row in csv.DictReader(stream) if not (directory / row["image"]).exists()]

    def save_photo(source: Mapping[str, str]) -> None:
        files.write_atomically(directory / source["image"], [_download_photo(source, mirrors)])

    outcomes = create_progress_bar("Downloading", len(missing), map_in_threads(save_photo, missing))
    if errors := list(filter(None, outcomes)):
        raise UserError(
            f"{len(errors)} photos are missing, such as: {errors[0]} Run the command again to "
            "retry them."
        )
    files.write_atomically(table, [labels])


def _download_photo(source: Mapping[str, str], mirrors: Sequence[str]) -> bytes:
    """Returns the photo as a JPEG, resized as the labelled copy was."""
    width, height = int(source["source_width"]), int(source["source_height"])
    name = Path(source["image"]).name
    causes = []
    for url in (source["url"], *(f"{mirror.rstrip('/')}/{name}" for mirror in mirrors)):
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                image = Image.open(io.BytesIO(response.read(_MAX_BYTES)), formats=["JPEG"])
            if abs(image.width * height / (image.height * width) - 1) > _MAX_ASPECT_ERROR:
                raise ValueError(f"it is {image.width}×{image.height}, not {width}×{height}")
            square = image.convert("RGB").resize(_SQUARE_SIZE, Image.Resampling.BICUBIC)
        except (OSError, ValueError, http.client.HTTPException) as error:
            causes.append(f"{url}: {error}")
            continue
        scale = _LONGER_SIDE / max(width, height)
        resized = square.resize((round(width * scale), round(height * scale)))
        resized.save(content := io.BytesIO(), "JPEG", quality=_QUALITY)
        return content.getvalue()
    raise PhotoError(f"{name} could not be downloaded ({causes[0]}).")


if __name__ == "__main__":
    runner.run_command(main, FLAGS, __doc__, required=["output"])
