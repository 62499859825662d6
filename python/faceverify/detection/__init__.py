"""Face detectors, one package each: `npd` and `landmarks`. `faceverify.detector_training` trains them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from faceverify.detection.npd import Cascade, Face, MainFace, NPDDetector, load_cascade, save_cascade

__all__ = ["Cascade", "Face", "MainFace", "NPDDetector", "load_cascade", "save_cascade"]


def __getattr__(name: str) -> Any:
    """Import and return the NPD attribute `name` lazily, so that the landmark detector does not load numba."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.npd"), name)
