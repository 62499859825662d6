"""Checks of layer settings and bottom shapes. Each raises CaffeError with the actual and the expected value."""

import math
from collections.abc import Collection, Sized

from google.protobuf.message import Message

from caffe.blob import Shape
from caffe.errors import CaffeError
from caffe.formats.spelling import format_typo_hint
from caffe.layer_types.base import CountRange, Shapes, require
from caffe.proto import caffe_pb2 as pb


def format_count_range(count_range: CountRange) -> str:
    minimum, maximum = count_range
    if maximum == math.inf:
        return f"at least {minimum}"
    return str(minimum) if minimum == maximum else f"{minimum} to {maximum}"


def require_field(settings: Message, field: str, is_valid: object, expected: str) -> None:
    """Raise CaffeError for the field `field` of `settings` unless `is_valid`.

    `expected` describes the valid values in the error message.
    """
    value = getattr(settings, field)
    require(is_valid, f"{field} is {f'{value:g}' if isinstance(value, float) else repr(value)}; expected {expected}")


def require_choice(field: str, selected: str, choices: Collection[str]) -> None:
    """Raise CaffeError, with a suggestion, if `selected`, the value of `field`, is not in `choices`."""
    if selected not in choices:
        problem = f'unknown {field} "{selected}".' if selected else f"{field} is missing."
        hint = format_typo_hint(selected, choices) or f" Expected one of: {', '.join(sorted(choices))}."
        raise CaffeError(problem + hint)


def require_standard_softmax(settings: pb.SoftmaxParameter) -> None:
    require_field(settings, "normalize_type", settings.normalize_type == "Softmax", "'Softmax'")


def require_positive(settings: Message, *names: str) -> None:
    for name in names:
        require_field(settings, name, getattr(settings, name) > 0, "a positive value")


def require_value_count(name: str, values: Sized, valid_counts: Collection[int], unit: str) -> None:
    """Raise CaffeError unless the length of `values`, the repeated field `name`, is in `valid_counts`.

    The error message states that the largest valid count is one value per `unit`.
    """
    expected = " or ".join(map(str, sorted(set(valid_counts))))
    require(len(values) in valid_counts, f"{name} has {len(values)} values; expected {expected} (one per {unit})")


def require_axis_count(shape: Shape, minimum: int, maximum: float = math.inf) -> None:
    expected = format_count_range((minimum, maximum))
    require(minimum <= len(shape) <= maximum, f"the bottom has shape {shape}; expected {expected} axes")


def require_same_shapes(bottoms: Shapes) -> None:
    for shape in bottoms:
        require(shape == bottoms[0], f"the bottoms differ in shape: got {shape}; expected {bottoms[0]}")


def normalize_axis(axis: int, shape: Shape) -> int:
    """Return the non-negative index of `axis` in `shape`."""
    expected = f"{-len(shape)} <= axis < {len(shape)}"
    require(-len(shape) <= axis < len(shape), f"axis {axis} is out of range for shape {shape}; expected {expected}")
    return axis % len(shape)
