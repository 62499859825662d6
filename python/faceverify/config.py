"""Configuration of a net, its input and its readout, with the CB-VGG paper's defaults.

This module imports no numerical library.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from faceverify.errors import InputError

DETECTORS = ("npd", "landmarks", "none")
FACE_CROPS = ("auto", "celeba", "lfw", "whole")
SHIPPED_CASCADE = Path(__file__).with_name("detection") / "cascade.npz"
SHIPPED_LANDMARK_MODEL = Path(__file__).with_name("detection") / "landmarks" / "model"
VALIDATION_FRACTION = 0.05
PREPROCESSING_DIRECTIVE = "preprocessing"  # the comment line of a deploy prototxt that holds a Preprocessing
READOUT_DIRECTIVE = "readout"  # the comment line of a deploy prototxt that holds a ReadoutConfig
MAX_FLOAT32 = 3.4e38
CROP_COUNTS = (1, 2, 10)
MEAN_COLOR = (94, 105, 129)  # VGG-Face's mean pixel in BGR order, rounded
IMPROVED_CBVGG_TITLE = "CB-VGG, improved recipe"
MULTIPLE_FACES_NOTE = "Images with several faces, of which the largest central one was taken: {:,}."


@dataclass(frozen=True)
class NetShape:
    """The dimensions of a VGG net. `width` multiplies the convolutions' channel counts; `fc` sizes fc6 and fc7."""

    width: float = 1.0
    fc: int = 4096
    input_size: int = 160
    classes: int = 29_731


@dataclass(frozen=True)
class Preprocessing:
    """Input preprocessing: crop and resize the face, subtract `mean` (BGR), multiply by `scale`.

    The face is the detector's box enlarged by `margin`; without a detector or a detection, it is `face_crop`.
    With `align`, the face is warped to the five-point template instead, and `margin` is `stored_size` over the side
    of the template, which is centred. `cascade` is the SHA-256 of the NPD detector's file; None means the bundled
    cascade. With `rgb`, the net takes the channels in RGB order.
    """

    stored_size: int = 170
    detector: str = "npd"
    cascade: str | None = None
    margin: float = 1.3
    face_crop: str = "auto"
    mean: tuple[float, ...] = MEAN_COLOR
    scale: float = 1 / 128
    rgb: bool = False
    align: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("detector", DETECTORS), ("face_crop", FACE_CROPS)):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}; expected one of {', '.join(choices)}")
        if not isinstance(self.stored_size, int) or not 0 < self.stored_size <= 4096:
            raise InputError(f"stored_size must be an integer from 1 to 4096, not {self.stored_size!r}")
        if not isinstance(self.cascade, str | None):
            raise InputError(f"cascade must be a file's SHA-256 or null, not {self.cascade!r}")
        if not _is_finite(self.margin) or not 0.5 <= self.margin <= 4:
            raise InputError(f"margin must be from 0.5 to 4, not {self.margin!r}")
        if len(self.mean) != 3 or not all(map(_is_finite, self.mean)):
            raise InputError(f"mean must be three finite numbers in B, G, R order, not {list(self.mean)}")
        if not _is_finite(self.scale):
            raise InputError(f"scale must be a finite number, not {self.scale!r}")
        if not isinstance(self.rgb, bool) or not isinstance(self.align, bool):
            raise InputError(f"rgb and align must be true or false, not {self.rgb!r} and {self.align!r}")
        if self.align and self.margin < 1:
            raise InputError(f"margin must be at least 1 with align, so that the template fits, not {self.margin}")
        if self.align and self.detector == "npd":
            raise InputError('align needs landmarks, which detector "npd" does not output; use detector "landmarks"')

    @classmethod
    def for_input(cls, input_size: int) -> Preprocessing:
        """Return the defaults, with `stored_size` scaled to `input_size` in the paper's ratio of 170 to 160."""
        return cls(stored_size=round(input_size * cls.stored_size / NetShape.input_size))

    @classmethod
    def from_json(cls, text: str | bytes, input_size: int | None = None) -> Preprocessing:
        """Return the Preprocessing in the JSON object `text`.

        If `text` has `align` but no `margin`, the side of the alignment template is `input_size`.

        Raises InputError for invalid JSON, an unknown or missing key, or an invalid value.
        """
        values = _parse_fields(cls, text, required_keys=("stored_size", "mean", "scale"))
        if values.get("align") is True:
            values.setdefault("detector", "landmarks")
            if input_size and isinstance(values["stored_size"], int):
                values.setdefault("margin", values["stored_size"] / input_size)
        mean = values.pop("mean")
        return cls(**values, mean=tuple(mean) if isinstance(mean, list) else (mean,))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as a JSON-serialisable dictionary, omitting `rgb` and `align` if they are false."""
        return {name: value for name, value in asdict(self).items() if value is not False}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def apply_overrides(self, overrides: Mapping[str, Any], input_size: int) -> Preprocessing:
        """Return a copy with the fields in `overrides` replaced, and with the fields that depend on them.

        With alignment, the central crop of `input_size` pixels is exactly the template.
        Raises InputError if `overrides` has a margin for aligned faces.
        """
        values = dict(overrides)
        if "margin" in values and self.detector == "none":
            values.setdefault("detector", "npd")
        align = values.setdefault("align", self.align and values.get("detector") != "npd")
        if align and "margin" in values:
            raise InputError(f"--margin cannot apply to aligned faces, which have a fixed crop; got {values['margin']}")
        if align and not self.align:
            border = round((self.stored_size - input_size) / 2 + 0.25)  # the same on each side; halves round up
            values["stored_size"] = input_size + 2 * border
            values["margin"] = values["stored_size"] / input_size
        elif self.align and not align:
            values.setdefault("margin", Preprocessing.margin)
        return replace(self, **values)


@dataclass(frozen=True)
class ReadoutConfig:
    """The configuration that maps a net's blobs to scores. The defaults are the CB-VGG paper's values.

    The embedding is the one blob in `blobs`, or `alpha` times the first of two plus `1 - alpha` times the second,
    averaged over `crops` crops. None means the paper's count for the benchmark. Evaluation then fits PCA to
    `pca` dimensions (0 for no PCA) and, with `lmnn`, LMNN.
    """

    blobs: tuple[str, ...] = ("fc6", "fc7")
    alpha: float = 0.15
    crops: int | None = None
    pca: int = 300
    lmnn: bool = True

    def __post_init__(self) -> None:
        names = self.blobs
        if len(names) not in (1, 2) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f"blobs must list one name or two different names, not {list(names)}")
        if not _is_finite(self.alpha) or not 0 <= self.alpha <= 1:
            raise InputError(f"alpha must be from 0 to 1, not {self.alpha!r}")
        if self.crops is not None and (type(self.crops) is not int or self.crops not in CROP_COUNTS):
            raise InputError(f"crops must be 1, 2, 10 or null, not {self.crops!r}")
        if type(self.pca) is not int or self.pca < 0:
            raise InputError(f"pca must be a number of dimensions, or 0 for no PCA, not {self.pca!r}")
        if not isinstance(self.lmnn, bool):
            raise InputError(f"lmnn must be true or false, not {self.lmnn!r}")

    @classmethod
    def for_cosine(cls, *blobs: str, crops: int | None = 2) -> ReadoutConfig:
        """Return the readout that compares the last of `blobs` by cosine, without PCA or LMNN."""
        return cls(blobs, alpha=0, crops=crops, pca=0, lmnn=False)

    @classmethod
    def from_json(cls, text: str) -> ReadoutConfig:
        """Return the ReadoutConfig in the JSON object `text`, or raise InputError if it is invalid.

        The key `blobs` is required. The other keys default to the values of `for_cosine`.
        """
        values = _parse_fields(cls, text, required_keys=("blobs",))
        blobs = values.pop("blobs")
        return replace(cls.for_cosine(*(blobs if isinstance(blobs, list) else [blobs])), **values)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def select_blobs(self, blobs: Sequence[str]) -> ReadoutConfig:
        """Return a copy whose embedding is the one blob in `blobs`, or the fusion of two with the default `alpha`."""
        return replace(self, blobs=tuple(blobs), alpha=ReadoutConfig.alpha if len(blobs) == 2 else 0)


@dataclass(frozen=True)
class ModelOptions:
    """User-supplied model settings, which take precedence over the metadata in the model's files.

    `overrides` holds fields of a Preprocessing. `blobs` is one blob, two to fuse, or empty for the model's own.
    """

    overrides: Mapping[str, Any] = field(default_factory=dict)
    blobs: tuple[str, ...] = ()
    cascade: Path | None = None
    landmark_model: Path | None = None


def _is_finite(number: object) -> bool:
    return isinstance(number, int | float) and not isinstance(number, bool) and abs(number) < MAX_FLOAT32


def _parse_fields(cls: type, text: str | bytes, required_keys: Sequence[str]) -> dict[str, Any]:
    """Return the JSON object `text` as a dictionary, whose keys must be fields of the dataclass `cls`.

    Raises InputError for invalid JSON, an unknown key, or a missing key of `required_keys`.
    """
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"invalid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"expected a JSON object with the keys {', '.join(required_keys)}, got {values!r:.80}")
    field_names = [field.name for field in fields(cls)]
    unknown_keys = [name for name in values if name not in field_names]
    problems = [f"{name!r} is missing" for name in required_keys if name not in values]
    problems += [f"{name!r} is not one of the keys {', '.join(field_names)}" for name in unknown_keys]
    if problems:
        raise InputError("; ".join(problems))
    return values


COMPACT_READOUT = ReadoutConfig.for_cosine("fc6", "fc7")
