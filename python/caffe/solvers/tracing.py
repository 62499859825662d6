"""Tracing of a solver step into one tensor function, using the layer and update code of eager execution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from caffe.blob import Blob
from caffe.core.graph import Graph
from caffe.errors import add_error_location
from caffe.layer_types.base import Pass, Tensors, active_tracer
from caffe.system.memory_format import to_channels_last

type Outputs = dict[str, Tensor]
# Runs one iteration on the blobs: (learning rate, bias correction) -> (loss, gradient norm, net outputs).
type StepFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Outputs]]


@dataclass(frozen=True)
class _Producer:
    """One call of `Pass.get_inputs`. `pass_offset` counts the layer's earlier passes within the step."""

    layer_label: str
    produce: Callable[[Pass], Tensors]
    context: Pass
    pass_offset: int


@dataclass(frozen=True)
class State:
    """The tensors that a step modifies in place: the values of each blob, and bfloat16 copies by blob index."""

    values: list[Tensor]
    bfloat16_copies: dict[int, Tensor]

    def bind_blobs(self, blobs: Sequence[Blob]) -> None:
        """Set the storage of `blobs` to `values` and `bfloat16_copies`, without copying."""
        for index, (blob, tensor) in enumerate(zip(blobs, self.values, strict=True)):
            blob.write(tensor)
            blob.values.bfloat16_copy = self.bfloat16_copies.get(index)

    @torch.no_grad()
    def copy_from_blobs(self, blobs: Sequence[Blob]) -> None:
        """Copy into `values` the data of each of `blobs` whose storage was replaced after `bind_blobs`."""
        for index, (blob, tensor) in enumerate(zip(blobs, self.values, strict=True)):
            current = blob.read(tensor.device)
            if current.untyped_storage() is not tensor.untyped_storage():
                tensor.copy_(current)
            if index in self.bfloat16_copies and blob.values.bfloat16_copy is not self.bfloat16_copies[index]:
                self.bfloat16_copies[index].copy_(tensor)


class TracedStep:
    """A step as a graph of PyTorch operators, which needs the host only for `produce_inputs`.

    `function(values, bfloat16_copies, inputs, scalars)` takes the fields of a State, the result of `produce_inputs`,
    and a vector of the rate and the bias correction. It returns a report and the net's outputs. The report is a vector
    of the loss, the gradient norm and, for each element of `checks`, a failure flag and the invalid value.
    """

    def __init__(self, graph: Graph, step: StepFunction, blobs: Sequence[Blob], state: State, scalars: Tensor) -> None:
        """Trace `step`, which updates the `blobs` of `graph`, into `function`.

        `step` runs twice with `scalars` on a copy of `state`: first to record the layers' inputs, and then to be
        traced.
        """
        self._graph = graph
        self._step = step
        self._blobs = blobs
        self._first_pass = graph.nodes[0].pass_count
        self.layer_label = ""
        self._producers: list[_Producer] = []
        self._traced_inputs: Iterator[Tensors] | None = None
        self._check_results: list[Tensor] = []
        self.checks: list[Callable[[float], str]] = []
        self.inputs: list[list[Tensor]] = []  # in one layout, whether a data set is streamed or resident
        values = [tensor.clone() for tensor in state.values]
        bfloat16_copies = {index: tensor.clone() for index, tensor in state.bfloat16_copies.items()}

        def run_traced_step(
            values: list[Tensor], bfloat16_copies: dict[int, Tensor], inputs: list[list[Tensor]], scalars: Tensor
        ) -> tuple[Tensor, Outputs]:
            self._traced_inputs = iter(inputs)
            return self._run_step(State(values, bfloat16_copies), scalars)

        try:
            self._run_step(State(values, bfloat16_copies), scalars)
            self.function: GraphModule = make_fx(run_traced_step)(values, bfloat16_copies, self.inputs, scalars)
        finally:
            state.bind_blobs(blobs)

    def produce_inputs(self) -> list[list[Tensor]]:
        """Return the batches, random numbers and scalars of the step that starts at the layers' current pass."""
        inputs = []
        for producer in self._producers:
            context = replace(producer.context, index=self._graph.nodes[0].pass_count + producer.pass_offset)
            with add_error_location(producer.layer_label):
                inputs.append(list(producer.produce(context)))
        return inputs

    def get_inputs(self, produce: Callable[[Pass], Tensors], context: Pass) -> Tensors:
        if self._traced_inputs is not None:
            return next(self._traced_inputs)
        self._producers.append(_Producer(self.layer_label, produce, context, context.index - self._first_pass))
        self.inputs.append([to_channels_last(tensor).clone() for tensor in produce(context)])
        return self.inputs[-1]

    def defer_check(self, values: Tensor, is_invalid: Tensor, format_error: Callable[[float], str]) -> None:
        location = self.layer_label
        has_failed, first_index = is_invalid.flatten().float().max(0, keepdim=True)
        self._check_results += [has_failed, values.flatten().float().gather(0, first_index)]
        self.checks.append(lambda value: f"{location}: {format_error(value)}")

    def _run_step(self, state: State, scalars: Tensor) -> tuple[Tensor, Outputs]:
        self._check_results = []
        self.checks = []
        state.bind_blobs(self._blobs)
        token = active_tracer.set(self)
        try:
            loss, gradient_norm, outputs = self._step(*scalars.unbind())
        finally:
            active_tracer.reset(token)
            self._graph.set_pass_count(self._first_pass)
            for blob in self._blobs:
                blob.gradient.clear()
        state.copy_from_blobs(self._blobs)
        return torch.cat([loss[None], gradient_norm[None], *self._check_results]), outputs
