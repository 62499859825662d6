"""Caffe's weight fillers, and the selection of a filler from a layer's settings."""

import math
from collections.abc import Callable
from typing import Any

import torch
from google.protobuf.message import Message
from torch import Tensor

from caffe.blob import Shape
from caffe.errors import CaffeError
from caffe.layer_types.base import Parameter
from caffe.layer_types.validation import require_choice
from caffe.proto import caffe_pb2 as pb

Filler = Callable[[Tensor, pb.FillerParameter, torch.Generator | None], Tensor]


def get_filler(settings: Message, field: str, **defaults: Any) -> pb.FillerParameter:
    """Return the filler `field` of `settings`, or a filler with the fields `defaults` if it is unset."""
    return getattr(settings, field) if settings.HasField(field) else pb.FillerParameter(**defaults)


def describe_weight_and_bias(
    settings: pb.ConvolutionParameter | pb.InnerProductParameter | pb.EmbedParameter, shape: Shape
) -> list[Parameter]:
    """Return a weight parameter of `shape`, followed by a bias parameter if `settings.bias_term`."""
    weight = Parameter(shape, settings.weight_filler)
    return [weight, Parameter((settings.num_output,), settings.bias_filler)] if settings.bias_term else [weight]


def validate_filler(filler: pb.FillerParameter, shape: Shape) -> None:
    """Raise CaffeError if `filler` has invalid settings or cannot fill a blob of `shape`."""
    require_choice("filler", filler.type, FILLERS)
    if filler.sparse != -1 and filler.type != "gaussian":
        raise CaffeError(f'sparse is {filler.sparse} for filler type "{filler.type}"; expected type "gaussian"')
    if filler.type == "gaussian" and filler.std < 0:
        raise CaffeError(f"the filler's std is {filler.std:g}; expected a non-negative value")
    if filler.type == "uniform" and filler.min > filler.max:
        raise CaffeError(f"the filler's min is {filler.min:g}; expected at most its max, {filler.max:g}")
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise CaffeError(f"the bilinear filler's blob has shape {shape}; expected 4 axes with square kernels")


def create_filled_tensor(filler: pb.FillerParameter, shape: Shape, generator: torch.Generator | None) -> Tensor:
    """Return a tensor of `shape` initialized by `filler`, on the device of `generator`."""
    device = generator.device if generator else None
    return FILLERS[filler.type](torch.empty(shape, device=device), filler, generator)


def _fill_gaussian(blob: Tensor, filler: pb.FillerParameter, generator: torch.Generator | None) -> Tensor:
    blob.normal_(filler.mean, filler.std, generator=generator)
    if filler.sparse >= 0:
        blob *= torch.empty_like(blob).uniform_(generator=generator) < filler.sparse / len(blob)
    return blob


def _fill_positive_unitball(blob: Tensor, _: pb.FillerParameter, generator: torch.Generator | None) -> Tensor:
    rows = blob.uniform_(generator=generator).view(len(blob) if blob.ndim else 1, -1)
    rows /= rows.sum(1, keepdim=True)
    return blob


def _fill_gaussian_unitball(blob: Tensor, _: pb.FillerParameter, generator: torch.Generator | None) -> Tensor:
    rows = blob.normal_(generator=generator).view(len(blob) if blob.ndim else 1, -1)
    rows /= rows.norm(dim=1, keepdim=True)
    return blob


def _compute_fan(blob: Tensor, filler: pb.FillerParameter) -> float:
    fan_in, fan_out = (blob.numel() / size for size in (*blob.shape, 1, 1)[:2])
    fans = {filler.FAN_IN: fan_in, filler.FAN_OUT: fan_out, filler.AVERAGE: (fan_in + fan_out) / 2}
    return fans[filler.variance_norm]


def _fill_xavier(blob: Tensor, filler: pb.FillerParameter, generator: torch.Generator | None) -> Tensor:
    bound = math.sqrt(3 / _compute_fan(blob, filler))
    return blob.uniform_(-bound, bound, generator=generator)


def _fill_msra(blob: Tensor, filler: pb.FillerParameter, generator: torch.Generator | None) -> Tensor:
    variance = 2 / _compute_fan(blob, filler) / (1 + filler.alpha**2)
    return blob.normal_(0, math.sqrt(variance), generator=generator)


def _fill_bilinear(blob: Tensor, *_: object) -> Tensor:
    size = blob.shape[3]
    factor = math.ceil(size / 2)
    center = (2 * factor - 1 - factor % 2) / (2 * factor)
    ramp = 1 - (torch.arange(size) / factor - center).abs()
    return blob.copy_(torch.outer(ramp, ramp))


FILLERS: dict[str, Filler] = {
    "constant": lambda blob, filler, _: blob.fill_(filler.value),
    "uniform": lambda blob, filler, generator: blob.uniform_(filler.min, filler.max, generator=generator),
    "gaussian": _fill_gaussian,
    "positive_unitball": _fill_positive_unitball,
    "gaussian_unitball": _fill_gaussian_unitball,  # from the NormFace fork
    "xavier": _fill_xavier,
    "msra": _fill_msra,
    "bilinear": _fill_bilinear,
}
