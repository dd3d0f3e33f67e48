"""The options of `reframe`, and their validation before any work starts."""

import dataclasses
import itertools
import numbers
from pathlib import Path
from typing import get_args

from data_pipelines.errors import UserError
from data_pipelines.utils import paths
from point_jax.cropping.specs import Aspect, CropSpec, Size, parse_crop_spec
from point_jax.reframing import encoder
from point_jax.reframing.layout import Layout

_MAX_CRF = 51
_CROP_OPTIONS = ("aspect", "size", "layout", "overrides", "trajectory", "trajectory_output")
# The options that each of these makes meaningless, and why.
_CONFLICTS = {
    "annotate": (_CROP_OPTIONS, "keeps the full frame"),
    "trajectory": (("overrides", "predictions", "trajectory_output"), "sets every window"),
}


@dataclasses.dataclass(frozen=True)
class ReframeOptions:
    """The arguments of `reframe_video`, which describes them. Its constructor validates them."""

    video: Path
    output: Path | None
    aspect: Aspect | None
    size: Size | None
    crf: float | None
    layout: str | None
    overrides: Path | None
    predictions: Path | None
    trajectory: Path | None
    trajectory_output: Path | None
    annotate: bool
    overwrite: bool

    def __post_init__(self) -> None:
        if not (self.output or self.trajectory_output):
            raise UserError("This command needs --output=VIDEO or --trajectory_output=FILE.csv.")
        for name, (others, reason) in _CONFLICTS.items():
            for other in others:
                if getattr(self, name) and getattr(self, other) is not None:
                    raise UserError(f"--{name} {reason}; leave out --{other}.")
        if self.layout not in (None, *get_args(Layout)):
            raise UserError(f"--layout is {self.layout!r}; write single or split.")
        if self.crf is not None:
            if not (isinstance(self.crf, numbers.Real) and 0 <= self.crf <= _MAX_CRF):
                raise UserError(f"--crf is {self.crf!r}; write a number from 0 to {_MAX_CRF}.")
            if not self.output:
                raise UserError("--crf would do nothing without --output; remove it.")
        if any(side % 2 for side in (self.crop_spec and self.crop_spec.size) or ()):
            raise UserError(f"--size is {self.size}; a video's width and height must be even.")
        self._check_output("output", self.output, tuple(encoder.FORMATS))
        self._check_output("trajectory_output", self.trajectory_output, (".csv",))

    @property
    def crop_spec(self) -> CropSpec | None:
        """The requested ratio and size, or None if neither `aspect` nor `size` is given."""
        if self.aspect is None and self.size is None:
            return None
        return parse_crop_spec(self.aspect, self.size, "largest")

    def check_not_input(self, *input_files: Path) -> None:
        outputs = filter(None, (self.output, self.trajectory_output))
        for output, file in itertools.product(outputs, input_files):
            if paths.is_same_file(output, file):
                raise UserError(f"{output} is the input; choose another output.")

    def _check_output(self, flag: str, file: Path | None, suffixes: tuple[str, ...]) -> None:
        if file is None:
            return
        if file.suffix.lower() not in suffixes:
            raise UserError(f"--{flag} is {file}; it must end in {', '.join(suffixes)}.")
        inputs = (self.video, self.overrides, self.predictions, self.trajectory)
        self.check_not_input(*filter(None, inputs))
        if file.exists() and not (self.overwrite and file.is_file()):
            raise UserError(f"{file} exists already; choose another --{flag}, or pass --overwrite.")
