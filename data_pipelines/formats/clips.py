"""Reads `clips.csv`, which maps each frame to its clip."""

from pathlib import Path

from data_pipelines.errors import UserError
from data_pipelines.formats.spreadsheet import read_table

CLIPS_FILE = "clips.csv"


class ClipIndex:
    """The clip of each frame of the dataset at `root`.

    If the file exists, it must list every frame.
    """

    def __init__(self, root: Path) -> None:
        self._file = root / CLIPS_FILE
        self._clips: dict[tuple[str, str], str] | None = None
        if self._file.exists():
            self._clips = {}
            for _, row in read_table(self._file, ("split", "image", "clip")).rows:
                split, image = row["split"].lower(), row["image"]
                clip = " ".join(row["clip"].split())  # also normalizes no-break spaces
                if image and self._clips.setdefault((split, image), clip) != clip:
                    raise UserError(f"{self._file} gives {split}, {image} two clips; keep one.")

    def get_clip(self, split: str, image: str) -> str:
        if self._clips is None:
            return ""
        clip = self._clips.get((split, image))
        if not clip:
            raise UserError(f"{self._file} gives no clip for {split}, {image}; add a row for it.")
        return clip
