"""The models that come with the package, one for each kind of box."""

from pathlib import Path

from data_pipelines.boxes import BoxKind

DIRECTORY = Path(__file__).parents[1] / "shipped"
NAMES: dict[BoxKind, str] = {"body": "bodies", "face": "faces"}
# They score a person's role, which changes slowly, so in a video they run only this often.
REFRESH_SECONDS = 2.0


def get_model_directory(box_kind: BoxKind) -> Path:
    return DIRECTORY / NAMES[box_kind]
