"""Net definitions in Python: `n = NetSpec(); n.conv = layers.Convolution(n.data, ...); n.to_proto()`."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from google.protobuf.message import Message

from caffe.formats.spelling import format_typo_hint
from caffe.proto import caffe_pb2 as pb


def param_name_dict() -> dict[str, str]:
    """Return a dict from layer type to parameter field name without `_param`, e.g. InnerProduct: inner_product."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in pb.LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    }


_PARAM_NAMES = param_name_dict()


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Set the field `name` of `proto` to `val`.

    A mapping sets the fields of a nested message. Values for a repeated field are appended.
    """
    if name not in (fields := proto.DESCRIPTOR.fields_by_name):
        raise AttributeError(f'{proto.DESCRIPTOR.name} has no field "{name}".{format_typo_hint(name, fields)}')
    field = getattr(proto, name)
    if hasattr(field, "extend"):
        for item in val if isinstance(val, list | tuple) else [val]:
            if isinstance(item, Mapping):
                _assign_fields(field.add(), item)
            else:
                field.append(item)
    elif isinstance(val, Mapping):
        _assign_fields(field, val)
    else:
        setattr(proto, name, val)


def _assign_fields(message: Message, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(message, name, value)


class Top:
    """The output with index `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> pb.NetParameter:
        return to_proto(self)


class Function:
    """A layer with its input tops and `params`. The `ntop` and `in_place` params are not protobuf fields."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, top in enumerate(self.inputs):
            if not isinstance(top, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(top)})")
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


Nameable = Top | Function  # a layer without tops is named directly


def to_proto(*tops: Nameable) -> pb.NetParameter:
    """Return the net that computes `tops`. Layers and blobs are named by type and a counter, e.g. Convolution1."""
    return _build_net(tops, {})


def _build_net(outputs: Iterable[Nameable], names: dict[Nameable, str]) -> pb.NetParameter:
    net = pb.NetParameter()
    counts = Counter[str]()
    layer_messages: dict[Function, pb.LayerParameter] = {}

    def assign_name(item: Nameable, type_name: str) -> str:
        if item not in names:
            counts[type_name] += 1
            names[item] = f"{type_name}{counts[type_name]}"
        return names[item]

    for fn in _sort_layers_topologically(outputs):
        bottoms = [layer_messages[top.fn].top[top.n] for top in fn.inputs]
        tops = bottoms if fn.in_place else [assign_name(top, fn.type_name) for top in fn.tops]
        name = assign_name(fn.tops[0] if fn.tops else fn, fn.type_name)
        layer_messages[fn] = net.layer.add(name=name, type=fn.type_name, bottom=bottoms, top=tops)
        _assign_layer_params(layer_messages[fn], fn.params)
    return net


def _sort_layers_topologically(outputs: Iterable[Nameable]) -> Iterator[Function]:
    """Yield the layers that `outputs` depend on, in depth-first post-order.

    The traversal is iterative, because the depth of a net can exceed the recursion limit.
    """
    stack = []
    visited = set()
    for output in reversed(list(outputs)):
        if not isinstance(output, Nameable):
            raise TypeError(f"got a {type(output).__name__}; expected a Top. Unpack the tops of a layer with ntop > 1")
        stack.append(output.fn if isinstance(output, Top) else output)
    while stack:
        if pending_inputs := [top.fn for top in stack[-1].inputs if top.fn not in visited]:
            stack += reversed(pending_inputs)
        elif (fn := stack.pop()) not in visited:
            visited.add(fn)
            yield fn


def _assign_layer_params(layer: pb.LayerParameter, params: Mapping[str, Any]) -> None:
    """Assign `params` to the type-specific message of `layer`.

    A key that is a field of `layer` but not of that message is assigned to `layer` itself.
    """
    type_params = getattr(layer, f"{_PARAM_NAMES[layer.type]}_param") if layer.type in _PARAM_NAMES else layer
    for key, value in params.items():
        is_layer_field = key in layer.DESCRIPTOR.fields_by_name and key not in type_params.DESCRIPTOR.fields_by_name
        try:
            assign_proto(layer if is_layer_field else type_params, key, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise type(error)(f'layer "{layer.name}", {key}: {error}') from None


class NetSpec:
    """A namespace of tops. Assigning a top to an attribute or item names its blob and layer; see `to_proto`."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):  # `copy` looks up attributes before `tops` exists
            raise AttributeError(f'the NetSpec has no top "{name}"; it has {list(vars(self).get("tops", ()))}')
        return self.tops[name]

    __setattr__ = __setitem__

    def to_proto(self) -> pb.NetParameter:
        return _build_net(self.tops.values(), {top: name for name, top in self.tops.items()})


class Layers:
    """Layer factory: `layers.Type(*bottoms, **params)` returns a top, a tuple of tops, or the layer if `ntop=0`."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):  # e.g. IPython's display hooks
            raise AttributeError(f"invalid layer type {type_name!r}; expected no leading underscore")

        def add_layer(*bottoms: Top, **params: Any) -> Any:
            fn = Function(type_name, bottoms, params)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return add_layer


class Parameters:
    """Access to the schema's enum values, e.g. `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(pb, f"{name}Parameter")


layers, params = Layers(), Parameters()
