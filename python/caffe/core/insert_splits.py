"""Caffe's net preprocessing: filtering layers by net state, and inserting Split layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from caffe.errors import CaffeError
from caffe.formats.prototxt import format_suggestion
from caffe.proto import caffe_pb2 as pb

_Top = tuple[int, int]  # (layer index, top index)


def is_included(layer: pb.LayerParameter, state: pb.NetState) -> bool:
    if layer.include and layer.exclude:
        raise CaffeError("include and exclude are both set; specify one of them, not both")
    if layer.include:
        return any(_matches_rule(state, rule) for rule in layer.include)
    return not any(_matches_rule(state, rule) for rule in layer.exclude)


def _matches_rule(state: pb.NetState, rule: pb.NetStateRule) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or rule.min_level <= state.level)
        and (not rule.HasField("max_level") or rule.max_level >= state.level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def insert_splits(layers: list[pb.LayerParameter]) -> Iterator[pb.LayerParameter]:
    """Yield `layers`, modified in place, with a Split after every top that is used more than once, as Caffe does."""
    producers, use_counts = _resolve_bottoms(layers)
    split_tops: dict[_Top, list[str]] = defaultdict(list)
    for layer_index, layer in enumerate(layers):
        for index, producer in enumerate(producers[layer_index]):
            if split_tops[producer]:
                layer.bottom[index] = split_tops[producer].pop(0)
        splits = []
        for index, top in enumerate(layer.top):
            if (count := use_counts[layer_index, index]) > 1:
                name = f"{top}_{layer.name}_{index}_split"
                names = split_tops[layer_index, index] = [f"{name}_{k}" for k in range(count)]
                split = pb.LayerParameter(name=name, type="Split", bottom=[top], top=names)
                if weight := _get_explicit_loss_weight(layer, index):  # the loss weight moves to the first output
                    split.loss_weight.extend([weight] + [0] * (count - 1))
                    layer.loss_weight[index] = 0
                    names.pop(0)
                splits.append(split)
        yield layer
        yield from splits


def _get_explicit_loss_weight(layer: pb.LayerParameter, top_index: int) -> float:
    return layer.loss_weight[top_index] if top_index < len(layer.loss_weight) else 0


def _resolve_bottoms(layers: list[pb.LayerParameter]) -> tuple[list[list[_Top]], Counter[_Top]]:
    """Return the producer of every bottom in `layers`, and the use count of every top."""
    latest_producers: dict[str, _Top] = {}
    producers = []
    use_counts = Counter[_Top]()
    for layer_index, layer in enumerate(layers):
        for bottom in layer.bottom:
            if bottom not in latest_producers:
                raise CaffeError(
                    f'layer "{layer.name}" reads the blob "{bottom}", which no earlier layer produces in this phase.'
                    + format_suggestion(bottom, list(latest_producers))
                )
        producers.append([latest_producers[bottom] for bottom in layer.bottom])
        use_counts.update(producers[-1])
        for index, top in enumerate(layer.top):
            latest_producers[top] = layer_index, index
            use_counts[layer_index, index] += bool(_get_explicit_loss_weight(layer, index))
    return producers, use_counts
