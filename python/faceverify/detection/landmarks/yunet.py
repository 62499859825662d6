"""YuNet (Wu, Peng and Yu, 2023), run by OpenCV from an ONNX file that the user supplies."""

import threading
from pathlib import Path

import cv2
import numpy as np

from caffe.system.input_files import read_input
from faceverify.detection.landmarks.faces import LandmarkFace
from faceverify.errors import InputError

DEFAULT_MIN_SCORE = 0.6
MAX_MODEL_BYTES = 64 << 20
LOG_LEVEL_ERROR = 2
_opencv_logging = getattr(cv2.utils, "logging", cv2)  # older releases have setLogLevel at the top level
_log_level_lock = threading.Lock()


class YuNetModel:
    """A YuNet model with batch size 1 and one OpenCV network per thread, because a network is not reentrant."""

    def __init__(self, model_path: Path, min_score: float | None) -> None:
        self._model_bytes = np.frombuffer(read_input(model_path, MAX_MODEL_BYTES, "a YuNet model"), np.uint8)
        self._min_score = min_score or DEFAULT_MIN_SCORE
        self._thread_state = threading.local()
        try:
            self.predict_faces(np.zeros((64, 64, 3), np.uint8))
        except cv2.error as error:
            raise InputError(f"{model_path} is not a YuNet ONNX model that OpenCV can run: {error.err}") from None

    def predict_faces(self, image: np.ndarray) -> list[LandmarkFace]:
        """Return the faces in a BGR `image` whose sides are multiples of 32."""
        if not hasattr(self._thread_state, "network"):
            self._thread_state.network = self._create_network()
        network = self._thread_state.network
        network.setInputSize(image.shape[1::-1])
        _, rows = network.detect(image)
        if rows is None:
            return []
        return [LandmarkFace(tuple(row[:4].tolist()), float(row[14]), row[4:14].reshape(5, 2)) for row in rows]

    def refine_faces(self, image: np.ndarray, faces: list[LandmarkFace]) -> list[LandmarkFace]:
        """Return `faces` unchanged: YuNet has no second stage."""
        return faces

    def _create_network(self) -> cv2.FaceDetectorYN:
        # OpenCV 5 warns about its own default target each time, so the process-wide log level is lowered for the call.
        with _log_level_lock:
            previous_level = _opencv_logging.setLogLevel(LOG_LEVEL_ERROR)
            try:
                empty_config = np.empty(0, np.uint8)
                return cv2.FaceDetectorYN.create("onnx", self._model_bytes, empty_config, (64, 64), self._min_score)
            finally:
                _opencv_logging.setLogLevel(previous_level)
