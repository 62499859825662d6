"""Coordinate mappings between NetSpec tops, for cropping in fully convolutional nets. The public names are BVLC's.

A map (axis, scale, shift) takes coordinate x to scale * x + shift on the axes after `axis`. An `axis` of None is
compatible with any other.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from caffe.net_spec import Function, Top, layers

Map = tuple[int | None, Any, Any]  # scale and shift are scalars, or arrays with one value per spatial axis

# Layer types with the identity map. Scripts may append to this list.
PASS_THROUGH_LAYERS = [
    "AbsVal", "BatchNorm", "Bias", "BNLL", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN", "MVN", "Power", "PReLU",
    "ReLU", "Scale", "Sigmoid", "Split", "TanH", "Threshold",
]  # fmt: skip

_IDENTITY: Map = (None, 1, 0)


class UndefinedMapException(Exception):  # noqa: N818
    """The layer type has no spatial correspondence between its bottom and top."""


class AxisMismatchException(Exception):  # noqa: N818
    """Two maps have different values of `axis`."""


def conv_params(fn: Function) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Return the axis, stride, dilated kernel size and padding of the convolution or pooling layer `fn`."""
    params = {**fn.params, **fn.params.get("convolution_param", {}), **fn.params.get("pooling_param", {})}
    axis_fields = [key for key in params if key.endswith(("_h", "_w"))]
    _require(not axis_fields, f"_h and _w fields are not supported: {axis_fields}; use kernel_size, stride and pad")
    stride, dilation = (np.atleast_1d(params.get(key, 1)) for key in ("stride", "dilation"))
    dilated_kernel = dilation * (np.atleast_1d(params["kernel_size"]) - 1) + 1
    return params.get("axis", 1), stride, dilated_kernel, np.atleast_1d(params.get("pad", 0))


def crop_params(fn: Function) -> tuple[int, np.ndarray]:
    """Return the first cropped axis and the offsets of the Crop layer `fn`."""
    params = {**fn.params, **fn.params.get("crop_param", {})}
    return params.get("axis", 2), np.atleast_1d(params.get("offset", 0))


def coord_map(fn: Function) -> Map:
    """Return the map from the bottom of the layer `fn` to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"layer type {fn.type_name} has no coordinate map")
    axis, stride, dilated_kernel, pad = conv_params(fn)
    window_centers = (axis, stride, (dilated_kernel - 1) / 2 - pad)
    return window_centers if fn.type_name == "Deconvolution" else inverse(window_centers)


def compose(base_map: Map, next_map: Map) -> Map:
    """Return the map that applies `next_map` and then `base_map`."""
    axes = {base_map[0], next_map[0]} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(f"base_map has axis {base_map[0]} and next_map {next_map[0]}; expected equal axes")
    _, scale, shift = base_map
    return next(iter(axes), None), scale * next_map[1], scale * next_map[2] + shift


def inverse(coord_map: Map) -> Map:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """Return the map from `top_from` to `top_to` through a common ancestor, or raise RuntimeError if there is none."""
    source_maps = dict(_iterate_ancestors(top_from))
    for ancestor, target_map in _iterate_ancestors(top_to):
        if ancestor in source_maps:
            return compose(target_map, inverse(source_maps[ancestor]))
    raise RuntimeError(f"top_from ({top_from.fn.type_name}) is not connected to top_to ({top_to.fn.type_name})")


def _iterate_ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """Yield `top` and its ancestors in breadth-first order, with the map from the ancestor to `top`."""
    queue, visited = [(top, _IDENTITY)], {top}
    for current, map_to_top in queue:
        yield current, map_to_top
        fn = current.fn
        for bottom in fn.inputs[:1] if fn.type_name == "Crop" else fn.inputs:  # Crop's second input sets the size
            if bottom not in visited:
                try:
                    queue.append((bottom, compose(map_to_top, coord_map(fn))))
                except UndefinedMapException:
                    break
                visited.add(bottom)


def crop(top_from: Top, top_to: Top) -> Top:
    """Create a Crop layer that aligns one top with another.

    Parameters
    ----------
    top_from, top_to : Top
        The top to crop, and the reference.

    Returns
    -------
    Top

    Raises
    ------
    AssertionError
        If the scales differ, or the offset is fractional or negative.
    """
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    _require(np.allclose(scale, 1), f"cannot crop: the scales differ by a factor of {scale}; expected 1")
    _require(np.allclose(offset, offset.round()), f"cannot crop at the fractional offset {offset}; expected integers")
    _require(offset.round().min() >= 0, f"cannot crop at the negative offset {offset}; increase the input's padding")
    crop_param = {"axis": 2 if axis is None else axis + 1, "offset": offset.round().astype(int).tolist()}
    return layers.Crop(top_from, top_to, crop_param=crop_param)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)  # the exception type of BVLC's coord_map
