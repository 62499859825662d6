"""Face detection with five landmarks."""

from faceverify.detection.landmarks.detector import LandmarkDetector
from faceverify.detection.landmarks.faces import LandmarkFace

__all__ = ["LandmarkDetector", "LandmarkFace"]
