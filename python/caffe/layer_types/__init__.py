"""Layer types. Importing this package registers every layer class in its modules."""

import importlib
import pkgutil

from caffe.layer_types.base import LAYER_TYPES, CountRange, Layer, require
from caffe.layer_types.validation import format_count_range, require_choice
from caffe.proto import caffe_pb2 as pb

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def layer_type_list() -> list[str]:
    """Return the names of the built-in layer types, sorted."""
    return sorted(LAYER_TYPES)


def create_layer(spec: pb.LayerParameter) -> Layer:
    """Instantiate the registered layer class for `spec.type`.

    Parameters
    ----------
    spec : LayerParameter
        Layer definition, with its `phase` set.

    Returns
    -------
    Layer

    Raises
    ------
    CaffeError
        If the type is unknown, or the settings or the bottom and top counts are invalid.
    """
    require_choice("layer type", spec.type, LAYER_TYPES)
    layer_type = LAYER_TYPES[spec.type]
    _require_blob_count("bottom", len(spec.bottom), layer_type.bottom_count_range)
    _require_blob_count("top", len(spec.top) or int(layer_type.is_loss), layer_type.top_count_range)
    return layer_type(spec)


def _require_blob_count(role: str, blob_count: int, count_range: CountRange) -> None:
    message = f"the layer has {blob_count} {role}(s); expected {format_count_range(count_range)} {role}(s)"
    require(count_range[0] <= blob_count <= count_range[1], message)
