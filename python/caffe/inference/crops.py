"""Multi-crop inference that computes the first layers once for the four corner crops of an image.

Corner crops overlap almost completely. Their activations differ from the full image's only in a border along each
interior edge, where the crop has padding and the image has pixels. The shared prefix of the net therefore runs on the
full image and on thin strips along those edges, and every crop's blob is assembled from both. The result equals that
of separate crops.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe.inference.ops import OpGraph, count_consumers, is_affine, is_convolution, is_max_pool
from caffe.layer_types.base import require
from caffe.layer_types.convolution import Convolution
from caffe.system.memory_format import allocate_batch

Origins = tuple[tuple[int, int], ...]  # (top, left) per crop
Block = tuple[slice, slice, Tensor]  # (target rows, target columns, values)

MIN_SAVED_MACS = 4e6  # multiply-accumulates per crop; a smaller saving does not offset the copies


@dataclass(frozen=True)
class CropLayout:
    """The geometry of square crops: their `crop_size` and (top, left) `origins` in images of `image_size`.

    If `mirror` is true, the horizontally flipped crops follow the original ones.
    """

    image_size: int
    crop_size: int
    origins: Origins
    mirror: bool

    def __post_init__(self) -> None:
        is_inside = all(0 <= start <= self.max_offset for origin in self.origins for start in origin)
        problem = f"crops of size {self.crop_size} at origins {self.origins} exceed image_size {self.image_size}"
        require(is_inside, f"{problem}; expected coordinates from 0 to {self.max_offset}")

    @property
    def max_offset(self) -> int:
        return self.image_size - self.crop_size

    @property
    def corner_origins(self) -> set[tuple[int, ...]]:
        return set(itertools.product((0, self.max_offset), repeat=2))


@dataclass(frozen=True)
class SharedPrefix:
    """The first `length` operations of a net, which the corner crops share."""

    length: int = 0
    stride: int = 1
    border_width: int = 0  # the distance from an edge, in input pixels, that padding affects

    def split_graph(self, graph: OpGraph) -> tuple[OpGraph, OpGraph]:
        """Return the prefix of `graph` and the remaining operations."""
        head, tail = graph.ops[: self.length], graph.ops[self.length :]
        boundary = {"boundary": head[-1].outputs[0]} if head else graph.inputs
        return OpGraph(head, graph.inputs, boundary), OpGraph(tail, boundary, graph.outputs)


def select_shared_prefix(op_graph: OpGraph, layout: CropLayout) -> SharedPrefix:
    """Return the prefix of `op_graph` that saves the most multiply-accumulates for the crops of `layout`.

    A longer prefix shares more operations, but requires wider border strips. The result is empty if no prefix saves at
    least MIN_SAVED_MACS.
    """
    savings = {SharedPrefix(): MIN_SAVED_MACS}
    if layout.max_offset and layout.corner_origins <= set(layout.origins):
        for prefix, macs_per_pixel in _iterate_prefixes(op_graph):
            if prefix.border_width and not (layout.max_offset % prefix.stride or layout.crop_size % prefix.stride):
                shared_pixels = (layout.image_size + 4 * prefix.border_width) ** 2
                savings[prefix] = macs_per_pixel * (layout.crop_size**2 - shared_pixels / 4)
    return max(reversed(savings), key=savings.__getitem__)


def _iterate_prefixes(op_graph: OpGraph) -> Iterator[tuple[SharedPrefix, float]]:
    """Yield the translation-equivariant prefixes of `op_graph`, with their multiply-accumulates per input pixel."""
    consumer_counts = count_consumers(op_graph.ops, op_graph.outputs)
    (value_id,) = op_graph.inputs.values()
    stride = 1
    border_width = 0
    macs_per_pixel = 0.0
    for length, op in enumerate(op_graph.ops, 1):
        if op.inputs != [value_id] or consumer_counts[value_id] > 1:
            return
        layer = op.node.layer
        value_id = op.outputs[0]
        if is_convolution(layer) and (pad := _get_same_padding(layer)) is not None:
            border_width += pad * stride
            macs_per_pixel += layer.blobs[0].count / stride**2
        elif is_max_pool(layer) and len({*layer.kernel, *layer.stride}) == 1 and not any(layer.pad):
            stride *= layer.stride[0]
            border_width = stride * math.ceil(border_width / stride)
        elif not is_affine(layer):
            return
        yield SharedPrefix(length, stride, border_width), macs_per_pixel


def _get_same_padding(layer: Convolution) -> int | None:
    """Return the padding of `layer` if it is equal on both axes and preserves the spatial size, or else None."""
    pad = layer.pad[0]
    return pad if (layer.stride, layer.pad, layer.spans) == ((1, 1), (pad, pad), [2 * pad + 1] * 2) else None


def create_crop_batch(
    images: Tensor,
    layout: CropLayout,
    prefix: SharedPrefix | None = None,
    run_prefix: Callable[[Tensor], Tensor] = lambda batch: batch,
) -> Tensor:
    """Return one batch with the crops of `images` that `layout` specifies, grouped by image.

    `run_prefix` computes the operations of `prefix`; the batch holds its output for each crop.
    """
    views = [(images, layout.origins)]
    if layout.mirror:
        views.append((images.flip(3), tuple((top, layout.max_offset - left) for top, left in layout.origins)))
    prefix = prefix or SharedPrefix()
    crop_blocks = [blocks for view in views for blocks in _compute_blocks(*view, layout, prefix, run_prefix)]
    size = layout.crop_size // prefix.stride
    _, _, template = crop_blocks[0][0]
    batch = allocate_batch((len(images) * len(crop_blocks), template.shape[1], size, size), template)
    for index, blocks in enumerate(crop_blocks):
        for rows, columns, block in blocks:
            batch[index :: len(crop_blocks), :, rows, columns] = block
    return batch


def _compute_blocks(
    images: Tensor, origins: Origins, layout: CropLayout, prefix: SharedPrefix, run_prefix: Callable[[Tensor], Tensor]
) -> Iterator[list[Block]]:
    activations = []
    if prefix.length:
        for rows in (images, _extract_strips(images, 2, layout, prefix)):
            activations.append([run_prefix(rows), run_prefix(_extract_strips(rows, 3, layout, prefix))])
    for top, left in origins:
        if activations and (top, left) in layout.corner_origins:
            yield [
                (rows, columns, activations[is_row_strip][is_column_strip][:, :, source_rows, source_columns])
                for rows, is_row_strip, source_rows in _get_segments(top, layout, prefix)
                for columns, is_column_strip, source_columns in _get_segments(left, layout, prefix)
            ]
        else:
            crop = images[:, :, top : top + layout.crop_size, left : left + layout.crop_size]
            yield [(slice(None), slice(None), run_prefix(crop))]


def _extract_strips(images: Tensor, axis: int, layout: CropLayout, prefix: SharedPrefix) -> Tensor:
    """Return the two border strips of `images` along `axis`, concatenated.

    They are the start of the second crop of `layout` and the end of the first, each twice `prefix.border_width` wide.
    The concatenation boundary affects only the adjacent half of each strip, which is discarded.
    """
    width = 2 * prefix.border_width
    starts = layout.max_offset, layout.crop_size - width
    return torch.cat([images.narrow(axis, start, width) for start in starts], axis)


def _get_segments(origin: int, layout: CropLayout, prefix: SharedPrefix) -> list[tuple[slice, bool, slice]]:
    """Return the segments along one axis of the blob of the corner crop at `origin`.

    A segment is (target slice, whether the source is a border strip, source slice). `layout` and `prefix` determine the
    sizes.
    """
    size, shift, border = (pixels // prefix.stride for pixels in (layout.crop_size, origin, prefix.border_width))
    if origin:
        return [(slice(border), True, slice(border)), (slice(border, size), False, slice(shift + border, None))]
    interior = slice(size - border)
    return [(interior, False, interior), (slice(size - border, size), True, slice(-border, None))]
