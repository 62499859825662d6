"""Scoring settings. This module imports no numerical library."""

from dataclasses import dataclass
from pathlib import Path

from faceverify.config import ReadoutConfig


@dataclass(frozen=True)
class ScoringConfig:
    """Settings of the mapping from features to pair scores. The defaults are the CB-VGG paper's."""

    alpha: float = ReadoutConfig.alpha
    pca: int = ReadoutConfig.pca
    lmnn: bool = ReadoutConfig.lmnn
    head: tuple[Path, Path] | None = None  # the deploy prototxt and weights of a net with a pair head
    optional_steps: frozenset[str] = frozenset()  # "pca" and "lmnn": skipped if the pair set is too small to fit them
