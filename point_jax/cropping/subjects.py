"""The ranked people of an image, as cropping needs them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines.boxes import Boxes, BoxKind, get_box_centers, get_box_sizes

# A face's side is the smaller of these fractions of its body's width and height.
_FACE_TO_BODY_RATIOS = (0.3, 0.2)


class Subjects(NamedTuple):
    """The people of an image, the most important first.

    Attributes:
        clarity: How likely it is that the image has a main person, if that is known.
        located_faces: The face of each body, if the model locates them.
    """

    boxes: Boxes
    scores: Float[np.ndarray, " people"]
    box_kind: BoxKind
    clarity: float | None = None
    located_faces: Boxes | None = None

    @property
    def faces(self) -> Boxes:
        """Each person's face box, which is estimated if it is not known."""
        if self.located_faces is not None:
            return self.located_faces
        return estimate_face_boxes(self.boxes, self.box_kind)


def estimate_face_boxes(boxes: Boxes, box_kind: BoxKind) -> Boxes:
    """Returns each person's face box. For a body, it is estimated at the top center."""
    if box_kind == "face":
        return boxes
    side = (get_box_sizes(boxes) * _FACE_TO_BODY_RATIOS).min(axis=1)
    center_x, top = get_box_centers(boxes)[:, 0], boxes[:, 1] + side / 2
    return np.column_stack([center_x - side / 2, top, center_x + side / 2, top + side])


def compute_focal_point(size: tuple[int, int], subjects: Subjects) -> tuple[float, float]:
    """Returns the center of the first person's face, or of an empty image, in fractions."""
    if not (len(subjects.boxes) and all(size)):
        return 0.5, 0.5
    left, top, right, bottom = subjects.faces[0].tolist()
    return round((left + right) / 2 / size[0], 4), round((top + bottom) / 2 / size[1], 4)
