"""The configuration of a fit."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from faceverify.config import ModelOptions
from faceverify.errors import InputError

NEW_MODEL_FLAGS = {"scratch": "--from-scratch", "siamese": "--siamese"}


class NetFiles(NamedTuple):
    """The files of a Caffe model."""

    deploy: Path
    weights: Path


@dataclass(frozen=True)
class FitConfig:
    """The options of `faceverify fit`. `initial_model` is "compact", "scratch", "siamese" or a model's files."""

    far: float
    initial_model: str | NetFiles = "compact"
    calibrate_only: bool = False
    epochs: float | None = None
    model_options: ModelOptions = field(default_factory=ModelOptions)
    seed: int = 0
    report: bool = True
    device: str | None = None
    identity_list: Path | None = None  # limits the fit to the identities that it names

    def __post_init__(self) -> None:
        if isinstance(self.initial_model, str) and self.initial_model not in ("compact", *NEW_MODEL_FLAGS):
            expected = '"compact", "scratch", "siamese" or a pair (deploy prototxt, caffemodel)'
            raise InputError(f"model must be {expected}, not {self.initial_model!r}")
        if self.epochs is not None and not 0 <= self.epochs < math.inf:
            raise InputError(f"epochs must be a finite number of at least 0, not {self.epochs}")
        model_flag = NEW_MODEL_FLAGS.get(str(self.initial_model))
        if model_flag and (self.calibrate_only or self.epochs == 0):
            flag = "--calibrate-only" if self.calibrate_only else "--epochs 0"
            raise InputError(f"{model_flag} fits a new net, so {flag} cannot apply")
        if self.calibrate_only and self.epochs:
            cause = "--calibrate-only disables training, so --epochs cannot apply"
            raise InputError(f"{cause}; got --epochs {self.epochs:g}")
        if self.identity_list and not self.is_labelled:
            raise InputError("--siamese uses no identity labels, so --identities cannot apply")

    @property
    def is_labelled(self) -> bool:
        return self.initial_model != "siamese"
