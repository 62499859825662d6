"""The execution plan of a net: steps in static single assignment form, pruned, fused and reordered."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from caffe.core.graph import Graph
from caffe.core.node import Node
from caffe.errors import CaffeError
from caffe.formats.prototxt import format_suggestion
from caffe.layer_types.activation import ReLU
from caffe.layer_types.base import Layer
from caffe.layer_types.convolution import Convolution
from caffe.layer_types.linear import InnerProduct
from caffe.layer_types.normalization import BatchNorm, Scale, ScaledBatchNorm
from caffe.layer_types.pooling import Pooling
from caffe.layer_types.reduction import Eltwise


@dataclass(eq=False)
class Step:
    node: Node
    inputs: list[int]
    outputs: list[int]
    is_in_place: bool = False  # the top may reuse the bottom's memory
    last_uses: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    outputs: dict[str, int]
    losses: dict[int, float]  # loss weights by value ID


def create_steps(nodes: Sequence[Node], outputs: Collection[str]) -> tuple[list[Step], dict[str, int]]:
    """Return one step per node of `nodes`, and the value IDs of the blobs `outputs` by name.

    A blob that is written in place maps to the ID of its last value.
    """
    steps = []
    latest_ids: dict[str, int] = {}
    value_counter = itertools.count()
    for node in nodes:
        steps.append(Step(node, [latest_ids[name] for name in node.bottoms], [next(value_counter) for _ in node.tops]))
        latest_ids.update(zip(node.tops, steps[-1].outputs, strict=True))
    for name in outputs:
        if name not in latest_ids:
            raise CaffeError(f'the net has no blob "{name}".{format_suggestion(name, list(latest_ids))}')
    return steps, {name: latest_ids[name] for name in outputs}


def create_plan(graph: Graph, outputs: Collection[str], with_loss: bool) -> Plan:
    """Return the optimized plan that computes the blobs `outputs` and, if `with_loss`, the loss."""
    steps, output_ids = create_steps(graph.nodes, outputs)
    weighted_values = (pair for step in steps for pair in zip(step.outputs, step.node.loss_weights, strict=True))
    losses = {value_id: weight for value_id, weight in weighted_values if weight and with_loss}
    retained_ids = {*output_ids.values(), *losses}

    if not with_loss:  # training also runs layers for their side effects, such as BatchNorm's statistics
        steps = prune_steps(steps, retained_ids)
    steps = _fuse_batch_norm_and_scale(steps, retained_ids)
    _move_pooling_before_relu(steps, retained_ids)
    _mark_in_place_steps(steps, retained_ids)
    for step in steps:  # after insert_splits, every value has one consumer
        step.last_uses = [value_id for value_id in step.inputs if value_id not in retained_ids]
    return Plan(steps, output_ids, losses)


def find_required_nodes(graph: Graph, outputs: Collection[str]) -> list[Node]:
    """Return the nodes of `graph` that the blobs `outputs` depend on, unfused and in order."""
    steps, output_ids = create_steps(graph.nodes, outputs)
    return [step.node for step in prune_steps(steps, set(output_ids.values()))]


def prune_steps(steps: list[Step], retained_ids: set[int]) -> list[Step]:
    """Return the `steps` that the values `retained_ids` depend on."""
    live_ids = set(retained_ids)
    live_steps = []
    for step in reversed(steps):
        if not live_ids.isdisjoint(step.outputs):
            live_ids.update(step.inputs)
            live_steps.append(step)
    return live_steps[::-1]


def _fuse_batch_norm_and_scale(steps: list[Step], retained_ids: set[int]) -> list[Step]:
    producers = {value_id: step for step in steps for value_id in step.outputs}
    fused_steps = []
    for step in filter(_is_channel_scale, steps):
        norm, scale = producers[step.inputs[0]], step.node
        is_plain_norm = type(norm.node.layer) is BatchNorm and not norm.node.layer.is_nvidia
        is_fusable = is_plain_norm and norm.node.needs_backward <= scale.propagate_down[0]
        if is_fusable and step.inputs[0] not in retained_ids:
            layer = ScaledBatchNorm(norm.node.layer.spec)
            layer.blobs.extend([*norm.node.layer.blobs, *scale.layer.blobs])
            norm.node = replace(norm.node, layer=layer, needs_backward=scale.needs_backward)
            norm.node.param_propagate_down = norm.node.param_propagate_down + scale.param_propagate_down
            norm.outputs = step.outputs
            fused_steps.append(step)
    return [step for step in steps if step not in fused_steps]


def _is_channel_scale(step: Step) -> bool:
    layer = step.node.layer
    if not isinstance(layer, Scale) or layer.bounds:
        return False
    return len(layer.blobs) == 2 and (layer.axis, len(layer.operand_shape)) == (1, 1)


def is_nonleaky_relu(node: Node | None) -> bool:
    return node is not None and isinstance(node.layer, ReLU) and not node.layer.negative_slope


def is_reorderable_max_pool(layer: Layer) -> TypeGuard[Pooling]:
    # If stride > kernel, a window can be empty, and moving a ReLU after it would turn its -FLT_MAX into 0.
    has_one_top = len(layer.spec.top) == 1
    return isinstance(layer, Pooling) and layer.is_max and has_one_top and max(layer.stride) <= min(layer.kernel)


def _move_pooling_before_relu(steps: list[Step], retained_ids: set[int]) -> None:
    """Swap each ReLU in `steps` with a following max pooling, unless the ReLU's output is in `retained_ids`.

    The two operations commute, as do their gradients, and the pooled blob is smaller.
    """
    producers = {value_id: step for step in steps for value_id in step.outputs}
    for pool in (step for step in steps if is_reorderable_max_pool(step.node.layer)):
        relu = producers[pool.inputs[0]]
        is_swappable = is_nonleaky_relu(relu.node) and relu.node.propagate_down == pool.node.propagate_down
        if is_swappable and pool.inputs[0] not in retained_ids:
            relu.node, pool.node = pool.node, relu.node


def _mark_in_place_steps(steps: list[Step], retained_ids: set[int]) -> None:
    """Set `is_in_place` on each ReLU in `steps` that may overwrite its input.

    The input must not be in `retained_ids`, and must be a new tensor that its producer's backward pass does not read.
    """
    allocating_types = Convolution | InnerProduct | Pooling | BatchNorm | Eltwise
    producers = {value_id: step.node.layer for step in steps for value_id in step.outputs}
    for step in steps:
        if is_nonleaky_relu(step.node) and step.inputs[0] not in retained_ids:
            step.is_in_place = isinstance(producers[step.inputs[0]], allocating_types)
