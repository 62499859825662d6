"""The executor of pycaffe's Net: it retains every blob and diff, and runs any range of layers."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe.blob import Blob
from caffe.core.graph import Graph
from caffe.core.node import Node, ParameterLeaves
from caffe.inference.deferred import DeferredForward
from caffe.inference.ops import is_pure
from caffe.layer_types.python import Python
from caffe.proto import caffe_pb2 as pb
from caffe.system import runtime
from caffe.system.float32 import use_ieee_float32
from caffe.system.log import logger
from caffe.system.memory import require_memory

Hook = Callable[[int], object]


@dataclass(frozen=True)
class _Trace:
    """The autograd record of a layer's last forward pass."""

    bottoms: list[Tensor]
    tops: list[Tensor]
    leaves: ParameterLeaves
    view_counts: dict[Blob, int]

    def is_possibly_modified(self, blob: Blob) -> bool:
        return blob.values.has_live_view or blob.values.view_count != self.view_counts.get(blob)


class InspectingExecutor:
    name = "inspect"
    precision = "float32"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.hooks: dict[str, list[Hook]] = defaultdict(list)  # by event, e.g. "before_forward"
        self._traces: dict[Node, _Trace] = {}
        self._has_run = False
        self.requested_blobs: set[str] = set()  # blobs that the caller is known to read after a pass
        self._deferred: DeferredForward | None = None
        is_inference_only = all(is_pure(node) and not node.needs_backward for node in graph.nodes)
        self._may_defer = graph.phase == pb.TEST and is_inference_only
        _share_view_storage(graph)
        for name, weight in graph.loss_weights.items():
            if weight:
                graph.blobs[name].gradient.write(torch.full(graph.blobs[name].shape, weight))

    def run(self, backward: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
        """Run a forward pass, and return the loss and the output blobs by name.

        If `backward` is true, also accumulate the parameters' diffs.
        """
        last_index = len(self.graph.nodes) - 1
        loss = self.forward(0, last_index)
        if backward:
            self.backward(last_index, 0)
        return loss, {name: self.graph.blobs[name].read() for name in self.graph.outputs}

    def try_deferred_forward(self, start: int, end: int) -> bool:
        """Run the layers from index `start` to `end` on fused operations, if possible, and return whether they ran.

        Such layers have no loss. Raises CaffeError if the blobs of a first pass exceed the available memory.
        """
        device = runtime.get_current_device()
        if not self._has_run:
            nodes = self.graph.nodes[start : end + 1]
            blobs = {name for node in nodes if not node.layer.shares_data for name in node.tops}
            require_memory(4 * sum(self.graph.blobs[name].count for name in blobs), device, "its blobs")
            self._has_run = True
        is_instrumented = self.graph.debug_info or self.hooks["before_forward"] or self.hooks["after_forward"]
        if not (self._may_defer and start == 0 <= end) or is_instrumented:
            return False
        if self._deferred is None or self._deferred.device != device:
            self._deferred = DeferredForward(self.graph, device, self.requested_blobs)
        return self._deferred.run(end + 1)

    def forward(self, start: int, end: int) -> Tensor:
        """Run the layers from index `start` to `end` inclusive, and return the sum of their weighted losses."""
        device = runtime.get_current_device()
        loss = torch.zeros((), device=device)
        if self.try_deferred_forward(start, end):
            return loss
        for layer_index in range(start, end + 1):
            node = self.graph.nodes[layer_index]
            self._call_hooks("before_forward", layer_index)
            for name, top, weight in zip(node.tops, self._forward_node(node, device), node.loss_weights, strict=True):
                blob = self.graph.blobs[name]
                top = top.detach()
                needs_diff_reset = blob.shape != top.shape or name in node.bottoms or blob.gradient.is_zero
                blob.write(top)
                if weight:
                    loss += weight * top.sum()
                    if needs_diff_reset:  # as in Caffe, the diff of a loss blob is its loss weight
                        blob.gradient.write(torch.full_like(top, weight))
            if self.graph.debug_info:
                self._log_magnitudes(node, is_forward=True)
            self._call_hooks("after_forward", layer_index)
        return loss

    def backward(self, start: int, end: int) -> None:
        device = runtime.get_current_device()
        for layer_index in range(start, end - 1, -1):
            node = self.graph.nodes[layer_index]
            self._call_hooks("before_backward", layer_index)
            if node.needs_backward and (any(node.propagate_down) or any(node.param_propagate_down)):
                self._backward_node(node, device)
                if self.graph.debug_info:
                    self._log_magnitudes(node, is_forward=False)
            self._call_hooks("after_backward", layer_index)

    def disable_deferred_forward(self) -> None:
        """Compute all pending blobs and disable lazy evaluation, so that a solver can update the weights in place."""
        if self._deferred:
            for blob in self.graph.blobs.values():
                blob.read()
        self._may_defer = False
        self._deferred = None

    def _call_hooks(self, event: str, layer_index: int) -> None:
        for hook in self.hooks[event]:
            hook(layer_index)

    def _forward_node(self, node: Node, device: torch.device, inputs: list[Tensor] | None = None) -> list[Tensor]:
        self._traces.pop(node, None)
        inputs = inputs or [self.graph.blobs[name].read_unaliased(device) for name in node.bottoms]
        bottoms = [x.data.requires_grad_(propagates) for x, propagates in zip(inputs, node.propagate_down, strict=True)]
        external_tops = [self.graph.blobs[name].read(device) for name in node.external_tops]
        with use_ieee_float32(device), torch.set_grad_enabled(node.needs_backward):
            tops, leaves = node.run(bottoms + external_tops, device, torch.float32, node.needs_backward)
        if node.needs_backward:
            input_blobs = [*(self.graph.blobs[name] for name in node.bottoms), *node.layer.blobs]
            view_counts = {blob: blob.values.view_count for blob in input_blobs}
            self._traces[node] = _Trace(bottoms, list(tops), leaves, view_counts)
        return list(tops)

    def _refresh_trace(self, node: Node, device: torch.device) -> None:
        """Run the forward pass of `node` again if it has no trace, or if its bottoms or parameters have changed."""
        trace = self._traces.get(node)
        bottoms = None
        if trace:
            if isinstance(node.layer, Python):  # its backward reads the blobs itself
                return
            traced_bottoms = zip(node.bottoms, trace.bottoms, strict=True)
            bottoms = [self._get_current_bottom(node, name, traced, trace) for name, traced in traced_bottoms]
            has_same_bottoms = all(map(operator.is_, bottoms, trace.bottoms))
            if has_same_bottoms and not any(map(trace.is_possibly_modified, node.layer.blobs)):
                return
        # Replay the last pass: reuse its random numbers, and leave the running statistics unchanged.
        pass_count = node.pass_count
        node.pass_count = max(pass_count - 1, 0)
        statistics = [(blob, blob.read().clone()) for blob in node.layer.blobs if node.layer.updates_statistics]
        self._forward_node(node, device, bottoms)
        node.pass_count = pass_count
        for blob, values in statistics:
            blob.write(values)

    def _get_current_bottom(self, node: Node, name: str, traced: Tensor, trace: _Trace) -> Tensor:
        """Return the bottom `name`, or `traced` if the blob is unchanged or `node` overwrote it in place."""
        blob = self.graph.blobs[name]
        if blob.shape == traced.shape and (name in node.tops or not trace.is_possibly_modified(blob)):
            return traced
        bottom = blob.read_unaliased(traced.device)
        return traced if torch.equal(bottom, traced) else bottom

    def _backward_node(self, node: Node, device: torch.device) -> None:
        self._refresh_trace(node, device)
        trace = self._traces[node]
        blobs = self.graph.blobs
        bottoms = [(blobs[name], x) for name, x in zip(node.bottoms, trace.bottoms, strict=True) if x.requires_grad]
        tops = {name: top for name, top in zip(node.tops, trace.tops, strict=True) if top.requires_grad}
        # Clone the diffs: a gradient can alias its top's diff, which the caller may modify.
        diffs = [blobs[name].read_diff(device).clone() for name in tops]
        inputs = [tensor for _, tensor in bottoms + trace.leaves]
        gradients: Sequence[Tensor | None] = [None] * len(inputs)
        if tops:
            with use_ieee_float32(device):
                gradients = torch.autograd.grad([*tops.values()], inputs, diffs, retain_graph=True, allow_unused=True)
        for (blob, _), gradient in zip(bottoms, gradients, strict=False):
            if gradient is None:
                blob.gradient.clear()
            else:
                blob.gradient.write(gradient)
        for (blob, _), gradient in zip(trace.leaves, gradients[len(bottoms) :], strict=True):
            if gradient is not None:
                blob.add_diff(gradient)

    def _log_magnitudes(self, node: Node, is_forward: bool) -> None:
        """Log the mean absolute data (if `is_forward`) or diff of the blobs of `node`, in `debug_info` format."""
        direction, role, field = ("Forward", "top", "data") if is_forward else ("Backward", "bottom", "diff")
        names = node.tops if is_forward else itertools.compress(node.bottoms, node.propagate_down)
        blobs = [(f"{role} blob {name}", self.graph.blobs[name]) for name in names]
        for description, blob in blobs + [(f"param blob {index}", blob) for index, blob in enumerate(node.layer.blobs)]:
            magnitude = (blob.read() if is_forward else blob.read_diff()).abs().mean().item()
            logger.info(f"    [{direction}] Layer {node.name}, {description} {field}: {magnitude:g}")


def _share_view_storage(graph: Graph) -> None:
    """Make the tops of Split, Reshape and Flatten in `graph` share their bottom's storage, so that writes propagate.

    A top that is later written in place has separate storage. In Caffe, that write corrupts other consumers' input.
    """
    in_place_tops = {name for node in graph.nodes for name in node.tops if name in node.bottoms}
    for node in graph.nodes:
        for name in set(node.tops) - in_place_tops if node.layer.shares_data else ():
            graph.blobs[name].values = graph.blobs[node.bottoms[0]].values
