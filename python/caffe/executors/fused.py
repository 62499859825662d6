"""The executor for training and testing: it runs a fused plan, frees intermediate blobs, and supports bfloat16."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from caffe.blob import Blob, Memory
from caffe.core.graph import Graph
from caffe.core.node import ParameterLeaves
from caffe.core.plan import create_plan
from caffe.layer_types.base import Pass, PrecisionPolicy, Tensors
from caffe.system import runtime
from caffe.system.float32 import use_ieee_float32

type GradientCallback = Callable[[Memory], None]


class FastExecutor:
    name = "fast"

    def __init__(
        self, graph: Graph, device: torch.device, precision: str = "float32", outputs: Collection[str] | None = None
    ) -> None:
        """Create the execution plan of `graph` for `device` and `precision`.

        If `outputs` is set, the plan has only the layers that those blobs depend on, and computes no loss.
        """
        self.graph, self.device = graph, device
        self.precision = runtime.resolve_precision(precision, device)
        self.plan = create_plan(graph, graph.outputs if outputs is None else outputs, with_loss=outputs is None)

    def run(
        self,
        backward: bool = False,
        inputs: Mapping[str, Tensor] | None = None,
        on_gradient: GradientCallback | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run a forward pass on the blobs `inputs`, and return the loss and the output blobs by name.

        If `backward` is true, also accumulate the parameters' diffs. `on_gradient` is then called during the backward
        pass with each parameter's diff, as soon as that is complete.
        """
        with use_ieee_float32(self.device), torch.set_grad_enabled(backward):
            values, leaves = self._forward(inputs or {}, backward)
            terms = (weight * values[value_id].float().sum() for value_id, weight in self.plan.losses.items())
            loss = sum(terms, torch.zeros((), device=self.device))
        if on_gradient:
            unused_diffs = {learnable.blob.gradient for learnable in self.graph.parameters.learnables}
            for diff in unused_diffs - {blob.gradient for blob, _ in leaves}:
                on_gradient(diff)
        if loss.requires_grad and leaves:
            with use_ieee_float32(self.device):
                _backpropagate_loss(loss, leaves, on_gradient)
        return loss.detach(), {name: values[value_id].detach().float() for name, value_id in self.plan.outputs.items()}

    def get_bfloat16_blobs(self) -> list[Blob]:
        """Return the parameters that a pass reads as bfloat16 copies."""
        layers = [step.node.layer for step in self.plan.steps if self.precision != "float32"]
        return [blob for layer in layers if layer.precision_policy is PrecisionPolicy.REDUCED for blob in layer.blobs]

    def _forward(self, inputs: Mapping[str, Tensor], backward: bool) -> tuple[dict[int, Tensor], ParameterLeaves]:
        values: dict[int, Tensor] = {}
        leaves: ParameterLeaves = []
        dtype = runtime.PRECISIONS[self.precision]
        for step in self.plan.steps:
            node = step.node
            bottoms = [
                values[value_id] if propagates or not backward else values[value_id].detach()
                for value_id, propagates in zip(step.inputs, node.propagate_down, strict=True)
            ]
            if names := node.external_tops:  # a script may write them between passes
                bottoms += Pass(self.device).get_inputs(partial(self._read_external_tops, names, inputs))
            for value_id in step.last_uses:
                del values[value_id]
            record = backward and node.needs_backward
            tops, step_leaves = node.run(bottoms, self.device, dtype, record, in_place=step.is_in_place)
            values.update(zip(step.outputs, tops, strict=True))
            leaves += step_leaves
        return values, leaves

    def _read_external_tops(self, names: list[str], inputs: Mapping[str, Tensor], context: Pass) -> Tensors:
        return [inputs[name] if name in inputs else self.graph.blobs[name].read(context.device) for name in names]


def _backpropagate_loss(loss: Tensor, leaves: ParameterLeaves, on_gradient: GradientCallback | None) -> None:
    """Add the gradient of `loss` with respect to each of `leaves` to its blob's diff."""
    pending_counts = Counter(blob.gradient for blob, _ in leaves)  # a shared parameter has one leaf per layer

    def add_gradient(blob: Blob, gradient: Tensor | None) -> None:
        if gradient is not None:
            blob.add_diff(gradient)
        pending_counts[blob.gradient] -= 1
        if on_gradient and not pending_counts[blob.gradient]:
            on_gradient(blob.gradient)

    tensors = [tensor for _, tensor in leaves]
    if on_gradient:
        for blob, tensor in leaves:
            tensor.register_hook(partial(add_gradient, blob))
        torch.autograd.grad(loss, tensors, allow_unused=True)
    else:
        for (blob, _), gradient in zip(leaves, torch.autograd.grad(loss, tensors, allow_unused=True), strict=True):
            add_gradient(blob, gradient)
