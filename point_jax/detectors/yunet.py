"""Detects faces with YuNet (Wu, Peng, Yu, 2023), through OpenCV."""

import threading
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float

from data_pipelines import images
from data_pipelines.errors import UserError
from data_pipelines.images.resize import resize_image
from data_pipelines.records import Record
from data_pipelines.utils.hashing import hash_bytes
from point_jax.detectors.base import DETECTORS, Detector, UnavailableDetectorError
from point_jax.runtime import hub

WEIGHTS = "opencv/face_detection_yunet@3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
MODEL_FILE = "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"

_LONGER_SIDE = 1024
_NOSE_DEPTH = 0.5  # of the nose's tip in front of the eyes, in eye distances


@DETECTORS.register("yunet")
class YuNet(Detector):
    """The YuNet detector, which outputs a box, a confidence and a yaw for each face."""

    finds = "face"
    default_min_confidence = 0.45
    most_overlap = 0.3

    def __init__(self, weights: str | None = None, min_confidence: float | None = None) -> None:
        self._model = np.frombuffer(_read_weights(weights), np.uint8)
        digest = hash_bytes(self._model.tobytes(), length=len(SHA256))
        super().__init__("YuNet" if digest == SHA256 else f"YuNet ({digest[:16]})", min_confidence)
        self._thread_state = threading.local()  # a network is stateful, so each thread has its own
        try:
            self._detect_faces(np.zeros((32, 32, 3), np.uint8))
        except cv2.error:
            raise UserError(
                f"{weights} does not hold YuNet; fetch {hub.get_file_url(WEIGHTS, MODEL_FILE)} "
                "again."
            ) from None

    def __call__(self, record: Record) -> Record:
        record = self.decode_record(record)
        # A required scale of 0 reuses the pixels that are already decoded.
        loaded = images.load_image(record, lambda *_: 0)
        size = np.maximum(np.multiply(loaded.size, self.scale_needed(*loaded.size)).round(), 1)
        faces = self._detect_faces(resize_image(loaded.pixels, *size.astype(int).tolist()))
        points = faces[:, :14].reshape(-1, 7, 2) * loaded.size / size
        boxes = np.hstack([points[:, 0], points[:, 0] + points[:, 1]])
        return self.attach_detections(record, boxes, faces[:, 14], estimate_yaw(points[:, 2:]))

    def scale_needed(self, width: int, height: int) -> float:
        return _LONGER_SIDE / max(width, height)

    def _detect_faces(self, pixels: np.ndarray) -> Float[np.ndarray, "faces 15"]:
        """Returns each face's corner, size, five landmarks and confidence."""
        if not hasattr(self._thread_state, "network"):
            cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
            self._thread_state.network = cv2.FaceDetectorYN.create(
                "onnx", self._model, np.zeros(0, np.uint8), (32, 32), self.min_confidence
            )
        network = self._thread_state.network
        network.setInputSize(pixels.shape[1::-1])
        _, faces = network.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        return np.zeros((0, 15)) if faces is None else faces.astype(np.float64)


def estimate_yaw(landmarks: Float[np.ndarray, "faces 5 2"]) -> Float[np.ndarray, " faces"]:
    """Estimates each face's yaw in degrees, from its eyes, its nose and the corners of its mouth.

    The distance between the eyes scales with cos(yaw), and the nose's offset with sin(yaw).
    """
    eyes, nose, mouth = landmarks[:, :2], landmarks[:, 2], landmarks[:, 3:]
    vertical = mouth.mean(axis=1) - eyes.mean(axis=1)
    horizontal = vertical[:, ::-1] * [1, -1]  # so that the estimate is invariant to roll
    eye_distance = np.abs(((eyes[:, 1] - eyes[:, 0]) * horizontal).sum(axis=1))
    nose_offset = ((nose - eyes.mean(axis=1)) * horizontal).sum(axis=1)
    return np.degrees(np.arctan2(nose_offset, _NOSE_DEPTH * eye_distance))


def _read_weights(weights: str | None) -> bytes:
    if weights:
        file = Path(weights).expanduser()
        file = file / MODEL_FILE if file.is_dir() else file
        if not file.is_file():
            raise UserError(f"The detector {file} does not exist; check the path.")
        return file.read_bytes()
    try:
        file = hub.download_file(WEIGHTS, MODEL_FILE)
    except UserError as error:
        raise UnavailableDetectorError(
            f"The face detector {error}, and pass it as --detector=FILE, or in Python as "
            "load(model, detector=FILE)."
        ) from error
    content = file.read_bytes()
    if hash_bytes(content, length=len(SHA256)) != SHA256:
        raise UserError(f"{file.resolve()} has the wrong checksum. Delete it, and try again.")
    return content
