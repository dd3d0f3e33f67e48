"""Removes local directory names from the text of outputs that are meant to be shared."""

import os
import re
from pathlib import Path

from data_pipelines.utils import paths

_ABSOLUTE_DIRECTORY = re.compile(r"(?<![^\s(\"'])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+")


def remove_directories(message: str, image_path: Path, display_name: str) -> str:
    """Returns `message` with `display_name` for `image_path`, and no other absolute path."""
    if paths.is_local(image_path):
        for path_form in (paths.canonicalize_path(image_path), str(image_path.absolute())):
            message = message.replace(paths.escape_surrogates(path_form), display_name)
            message = message.replace(path_form, display_name)
        # These may contain spaces, at which the pattern stops.
        directories = (Path.cwd(), *image_path.absolute().parents)
        for directory in (path for path in directories if path != path.parent):
            message = re.sub(rf"(?<!\S){re.escape(f'{directory}{os.sep}')}", "", message)
    return _ABSOLUTE_DIRECTORY.sub("", message)
