"""User-defined Python layers, with pycaffe's interface."""

import importlib
import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from caffe.blob import Blob, BlobList
from caffe.errors import CaffeError
from caffe.layer_types import base
from caffe.layer_types.base import Pass, Shapes, Tensors, register, require
from caffe.proto import caffe_pb2 as pb


class Phase(IntEnum):
    """A Python layer's phase: an integer as in BVLC Caffe, whose `str` is its name as in the Faster R-CNN fork."""

    TRAIN = pb.TRAIN
    TEST = pb.TEST

    def __str__(self) -> str:
        return self.name


class Layer:
    """Base class of Python layers, exported as `caffe.Layer`.

    A subclass overrides `setup`, `reshape`, `forward` and `backward`, which receive lists of blobs.

    Parameters
    ----------
    param : LayerParameter, optional
        Layer definition; unused by the base class.

    Attributes
    ----------
    blobs : BlobList
        Learnable parameters. Add them in `setup` with `blobs.add_blob`.
    param_str : str
        Value of `python_param.param_str`.
    phase : int
        `caffe.TRAIN` or `caffe.TEST`. `str(phase)` is "TRAIN" or "TEST".
    """

    type = "Python"
    blobs: BlobList
    param_str: str
    param_str_: str  # its name in the Faster R-CNN fork
    phase: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Layer:
        layer = super().__new__(cls)
        layer.blobs = BlobList()  # set here, because subclasses rarely call __init__
        return layer

    def __init__(self, param: pb.LayerParameter | None = None) -> None:
        """Accept and ignore `param`. Subclasses initialise themselves in `setup`."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Validate `bottom` and `top`, and create the parameters. Called once, before the first `reshape`."""

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Set the shapes of `top` from those of `bottom`. Called before every `forward`."""

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Compute the data of `top` from the data of `bottom`."""
        raise CaffeError(f"{type(self).__name__} does not implement forward(bottom, top)")

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Compute the diffs of the parameters, and of each `bottom` whose `propagate_down` is true, from `top`."""
        raise CaffeError(f"{type(self).__name__} does not implement backward(top, propagate_down, bottom)")


@register
class Python(base.Layer):
    """Imports `python_param.module`, and runs its class `python_param.layer` on the CPU."""

    bottom_count_range = top_count_range = (0, math.inf)
    is_traceable = False

    def setup(self) -> None:
        settings = self.spec.python_param
        for name in ("module", "layer"):
            require(getattr(settings, name), f"python_param.{name} is empty; expected a name")
        try:
            module = importlib.import_module(settings.module)
        except ModuleNotFoundError as error:
            raise CaffeError(f"cannot import {settings.module}: {error}. Add its directory to PYTHONPATH") from None
        layer_class = getattr(module, settings.layer, None)
        if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
            raise CaffeError(f"{settings.module} has no subclass of caffe.Layer named {settings.layer}")
        self.user_layer = layer_class(self.spec)
        self.user_layer.param_str = self.user_layer.param_str_ = settings.param_str
        self.user_layer.phase = Phase(self.spec.phase)
        self.blobs = self.user_layer.blobs
        self.is_set_up = False

    def attach_blobs(self, bottoms: list[Blob], tops: list[Blob]) -> None:
        self.bottom, self.top = bottoms, tops

    def shapes(self, bottoms: Shapes) -> Shapes:
        for blob, shape in zip(self.bottom, bottoms, strict=True):
            blob.reshape(*shape)
        if not self.is_set_up:
            self.user_layer.setup(self.bottom, self.top)
            self.is_set_up = True
        self.user_layer.reshape(self.bottom, self.top)
        return [blob.shape for blob in self.top]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return _PythonLayerFunction.apply(self, context.device, *bottoms, *params)


class _PythonLayerFunction(torch.autograd.Function):
    """Autograd function that runs a Python layer.

    The layer's parameters are inputs only so that autograd calls `backward`; the layer writes their diffs itself.
    """

    @staticmethod
    def forward(ctx: Any, layer: Python, device: torch.device, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.layer = layer
        ctx.device = device
        for blob, bottom in zip(layer.bottom, inputs, strict=False):
            blob.write(bottom.detach())
        with torch.enable_grad():  # the layer may use autograd itself
            layer.user_layer.reshape(layer.bottom, layer.top)
            layer.user_layer.forward(layer.bottom, layer.top)
        return tuple(blob.read(device).clone() for blob in layer.top)

    @staticmethod
    def backward(ctx: Any, *top_diffs: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        for blob, diff in zip(layer.top, top_diffs, strict=True):
            blob.gradient.write(diff)
        propagate_down = list(ctx.needs_input_grad[2 : 2 + len(layer.bottom)])
        with torch.enable_grad():
            layer.user_layer.backward(layer.top, propagate_down, layer.bottom)
        diffs = [blob.read_diff(ctx.device).clone() for blob in layer.bottom]
        return None, None, *diffs, *[None] * len(layer.blobs)
