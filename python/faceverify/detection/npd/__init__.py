"""The NPD detector (Liao, Jain and Li, TPAMI 2016)."""

from faceverify.detection.npd.cascade import Cascade
from faceverify.detection.npd.detector import Face, MainFace, NPDDetector
from faceverify.detection.npd.formats import load_cascade, save_cascade

__all__ = ["Cascade", "Face", "MainFace", "NPDDetector", "load_cascade", "save_cascade"]
