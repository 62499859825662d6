"""The layer interface (shapes, parameters and a forward function), shared by the executors and the exporters."""

import enum
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from caffe.blob import Blob, BlobList, Shape
from caffe.errors import CaffeError
from caffe.proto import caffe_pb2 as pb

Tensors = Sequence[Tensor]
Shapes = Sequence[Shape]
CountRange = tuple[int, float]  # the minimum and the maximum, inclusive; math.inf for no maximum


class PrecisionPolicy(enum.Enum):
    """The dtype in which a layer computes when the net runs in bfloat16."""

    FLOAT32 = enum.auto()
    REDUCED = enum.auto()  # bfloat16, including the parameters
    MATCH_INPUT = enum.auto()  # the dtype of the bottoms, with float32 parameters


@dataclass(frozen=True)
class Parameter:
    shape: Shape
    filler: pb.FillerParameter = field(default_factory=pb.FillerParameter)


@dataclass(frozen=True)
class Pass:
    """The context of one forward pass of a layer.

    Batches and random numbers depend only on its fields, so a resumed run reproduces them.
    """

    device: torch.device
    index: int = 0  # number of earlier forward calls of the layer
    seed: tuple[int, ...] | None = None  # None selects PyTorch's global generator
    rank: int = 0  # of this process, among the `world_size` processes that share the data
    world_size: int = 1
    may_overwrite: bool = False  # the bottom has no other consumer
    use_cpu_kernels: bool = False  # a solver's float32 CPU pass, which needs only first derivatives

    def create_generator(self) -> torch.Generator | None:
        if self.seed is None:
            return None
        state = np.random.SeedSequence([*self.seed, self.index, self.rank]).generate_state(1, np.uint64)
        return torch.Generator(self.device).manual_seed(int(state[0]))

    def get_inputs(self, produce: Callable[[Pass], Tensors]) -> Tensors:
        """Return `produce(self)`: tensors that differ from pass to pass, such as a batch or random numbers.

        A layer must use `index` and `create_generator` only inside `produce`. A traced step takes these tensors as
        inputs, and calls `produce` again before each replay, so every executor gets the same values.
        """
        tracer = active_tracer.get()
        return tracer.get_inputs(produce, self) if tracer else produce(self)

    def draw_uniform(self, *shape: int) -> Tensor:
        """Return uniform float32 numbers in [0, 1) with `shape`, generated in row-major order.

        A second call in the same pass returns the same numbers.
        """

        def draw_numbers(context: Pass) -> Tensors:
            return [torch.rand(shape, device=context.device, generator=context.create_generator())]

        return self.get_inputs(draw_numbers)[0]

    def compute_scalar(self, schedule: Callable[[int], float]) -> Tensor:
        """Return `schedule(self.index)` as a float32 scalar tensor on `self.device`."""
        (scalar,) = self.get_inputs(lambda ctx: [torch.full((), float(schedule(ctx.index)), device=ctx.device)])
        return scalar


class Tracer(Protocol):
    """Intercepts the host-side operations of a forward pass while a solver step is traced."""

    layer_label: str  # error location of the running layer; set by its Node

    def get_inputs(self, produce: Callable[[Pass], Tensors], context: Pass) -> Tensors: ...

    def defer_check(self, values: Tensor, is_invalid: Tensor, format_error: Callable[[float], str]) -> None: ...


active_tracer: ContextVar[Tracer | None] = ContextVar("active_tracer", default=None)


class Layer:
    """Base class of the layer types. Subclasses read `spec` in `setup`, and raise CaffeError for invalid settings."""

    bottom_count_range: ClassVar[CountRange] = (1, 1)
    top_count_range: ClassVar[CountRange] = (1, 1)
    channels_last: ClassVar[bool] = False  # it is faster in channels-last memory format
    shares_data: ClassVar[bool] = False  # in Caffe, its tops are views of its bottom
    is_loss: ClassVar[bool] = False  # its first top has loss weight 1, and may be unnamed
    has_dynamic_shape: ClassVar[bool] = False  # its tops' shapes depend on values, and may differ from `shapes`
    reshapes_stored_blobs: ClassVar[bool] = False  # it loads any stored parameter that has the right element count

    # `setup` may set these.
    precision_policy = PrecisionPolicy.FLOAT32
    updates_statistics = False  # `forward` updates the parameters that are not learned
    label_bottoms: tuple[int, ...] = ()  # indices of the bottoms that receive no gradient
    is_traceable = True  # host code runs only in `Pass.get_inputs` and `convert_to_indices`
    data_notes = b""  # the contents of data_notes.txt in a data layer's source

    def __init__(self, spec: pb.LayerParameter) -> None:
        self.spec = spec
        self.type = spec.type
        self.training = spec.phase == pb.TRAIN
        self.blobs = BlobList()
        # Initial values of the tops that the caller fills, by top index. `forward` receives them after its bottoms.
        self.external_tops: dict[int, float] = {}
        self.setup()

    def setup(self) -> None:
        """Read and validate the settings in `spec`."""

    def attach_blobs(self, bottoms: list[Blob], tops: list[Blob]) -> None:
        """Receive the net's `bottoms` and `tops` blobs. Only Python layers use them."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        """Validate the shapes `bottoms`, and return the shapes of the tops."""
        return bottoms[:1]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        """Return the shape and the filler of each parameter blob. Called after `shapes`, with the same `bottoms`."""
        return []

    def is_learned(self, param_index: int) -> bool:
        """Return whether a solver may update the parameter `param_index`."""
        return not self.updates_statistics

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        """Return the tops computed from `bottoms` and the parameter tensors `params`.

        Autograd derives the backward pass, so `bottoms` may be modified only if `context.may_overwrite` is true.
        """
        raise NotImplementedError


LAYER_TYPES: dict[str, type[Layer]] = {}


def register[L: "Layer"](layer_type: type[L]) -> type[L]:
    """Register the class `layer_type` under its name, for use in prototxts, and return it. Used as a decorator."""
    LAYER_TYPES[layer_type.__name__] = layer_type
    return layer_type


def require(condition: object, message: str) -> None:
    """Raise CaffeError with `message` if `condition` is false."""
    if not condition:
        raise CaffeError(message)
