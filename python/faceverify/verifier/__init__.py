"""Face verification at a calibrated false-accept rate."""

from faceverify.verifier.annotation import draw_faces
from faceverify.verifier.inputs import FaceRegion
from faceverify.verifier.results import AmbiguousFaceError, Answer, EmbeddedFace, LowQualityError, NoFaceError, Sighting
from faceverify.verifier.templates import Template
from faceverify.verifier.verifier import Verifier

__all__ = [
    "AmbiguousFaceError",
    "Answer",
    "EmbeddedFace",
    "FaceRegion",
    "LowQualityError",
    "NoFaceError",
    "Sighting",
    "Template",
    "Verifier",
    "draw_faces",
]
