"""Face verification: data sets, features, metric learning and benchmarks."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from faceverify.detection import NPDDetector as NPDDetector
    from faceverify.detection.landmarks import LandmarkDetector as LandmarkDetector
    from faceverify.gallery import Gallery as Gallery
    from faceverify.metric_learning.lmnn import LMNN as LMNN
    from faceverify.metric_learning.pair_mining import mine_pairs as mine_pairs
    from faceverify.verifier import FaceRegion as FaceRegion
    from faceverify.verifier import NoFaceError as NoFaceError
    from faceverify.verifier import Template as Template
    from faceverify.verifier import Verifier as Verifier
    from faceverify.verifier.fitting.api import fit_verifier as fit_verifier

# Each public name is imported on first use, so that `faceverify --help` loads no numerical library.
_MODULES = {
    "Gallery": "faceverify.gallery",
    "LandmarkDetector": "faceverify.detection.landmarks",
    "fit_verifier": "faceverify.verifier.fitting.api",
    "FaceRegion": "faceverify.verifier",
    "LMNN": "faceverify.metric_learning.lmnn",
    "NPDDetector": "faceverify.detection",
    "mine_pairs": "faceverify.metric_learning.pair_mining",
    "NoFaceError": "faceverify.verifier",
    "Template": "faceverify.verifier",
    "Verifier": "faceverify.verifier",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
