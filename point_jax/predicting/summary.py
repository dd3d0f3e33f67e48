"""Counts the outcomes of a `predict` command."""

import dataclasses
from collections.abc import Mapping, Sequence

from point_jax.predicting.schema import Prediction


@dataclasses.dataclass
class Summary:
    """The outcomes of the requested files.

    Attributes:
        resumed_count: The files that an earlier run ranked.
        failed_count: The files and directories that could not be used.
    """

    ranked_count: int = 0
    videos: set[str] = dataclasses.field(default_factory=set)
    frame_count: int = 0
    resumed_count: int = 0
    empty_count: int = 0
    failed_count: int = 0
    first_error: str = ""

    def __str__(self) -> str:
        text = f"Ranked {self.ranked_count} images, {self.empty_count} of them with nobody in them"
        if self.frame_count:
            videos = (
                f"{self.frame_count} frames of {len(self.videos)} "
                f"video{'s' * (len(self.videos) > 1)}"
            )
            text = f"{text}, and {videos}" if self.ranked_count else f"Ranked {videos}"
        if self.resumed_count:
            text += f"; {self.resumed_count} were done before"
        if self.failed_count:
            return f"{text}; {self.failed_count} failed, such as: {self.first_error}"
        return f"{text}."

    def count_prediction(self, prediction: Prediction) -> None:
        if "error" in prediction:
            self.count_failure(prediction["error"])
        elif "frame" in prediction:
            self.frame_count += 1
            self.videos.add(prediction["image"])
        else:
            self.ranked_count += 1
            self.empty_count += not prediction["people"]

    def count_failure(self, message: str) -> None:
        self.failed_count += 1
        self.first_error = self.first_error or message

    def count_resumed(self, completed: Mapping[str, bool], directory_errors: Sequence[str]) -> None:
        """Counts the outcomes that are known before ranking. `completed` is `ResumeState`'s."""
        self.resumed_count = sum(completed.values())
        for message in directory_errors:
            self.count_failure(message)
        for key, is_reachable in completed.items():
            if not is_reachable:
                self.count_failure(f"{key} cannot be read now, so its prediction is retained.")
