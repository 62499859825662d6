"""Extracting the subnet that computes some blobs, and adapting its input to one square BGR image."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from caffe.proto import caffe_pb2 as pb
from faceverify.errors import InputError
from faceverify.models.builder import NetBuilder, build_input_layer

GREY_WEIGHTS = (0.114, 0.587, 0.299)  # ITU-R BT.601, in BGR order


@dataclass(frozen=True)
class ImageInput:
    """The input blob of a net that takes one image."""

    name: str
    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        """The side of the smallest square that contains the input."""
        return max(self.height, self.width)


def list_blobs(net: pb.NetParameter) -> list[str]:
    """Return the blob names of `net`, in layer order."""
    return list(dict.fromkeys(top for layer in net.layer for top in layer.top))


def find_output_layers(net: pb.NetParameter) -> dict[str, pb.LayerParameter]:
    """Return a mapping from each blob of `net` that no later layer reads to the last layer that writes it."""
    outputs: dict[str, pb.LayerParameter] = {}
    for layer in net.layer:
        for bottom in layer.bottom:
            outputs.pop(bottom, None)
        outputs.update(dict.fromkeys(layer.top, layer))
    return outputs


def find_required_layers(
    net: pb.NetParameter, blobs: Collection[str], input_blobs: Collection[str] = ()
) -> list[pb.LayerParameter]:
    """Return the layers of `net` that compute `blobs` from its inputs and from `input_blobs`, in order."""
    required = set(blobs)
    layers = []
    for layer in reversed(net.layer):
        if required.intersection(layer.top):
            required.update(bottom for bottom in layer.bottom if bottom not in input_blobs)
            layers.append(layer)
    return layers[::-1]


def find_image_input(net: pb.NetParameter, blobs: Collection[str], deploy: Path) -> ImageInput:
    """Return the input of `net`, read from `deploy`, that `blobs` depend on.

    Raises InputError unless it is exactly one image with 1 or 3 channels.
    """
    layers = find_required_layers(net, blobs)
    used_blobs = {*blobs, *(bottom for layer in layers for bottom in layer.bottom)}
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in layers:
        if layer.type == "Input":
            input_shapes = list(layer.input_param.shape)
            if len(input_shapes) == 1:  # one shape applies to every top
                input_shapes *= len(layer.top)
            top_shapes = zip(layer.top, input_shapes, strict=False)
            shapes |= {top: tuple(shape.dim) for top, shape in top_shapes if top in used_blobs}
    match list(shapes.items()):
        case [(name, (_, 1 | 3 as channels, height, width))] if min(height, width) > 0:
            return ImageInput(name, channels, height, width)
    raise InputError(f"{deploy} has the inputs {shapes}; expected one image with 1 or 3 channels")


def build_input_adapter(image: ImageInput, rgb: bool) -> Sequence[pb.LayerParameter]:
    """Return layers that centre-crop a square BGR image to `image`, and convert it to grey or, with `rgb`, to RGB."""
    net = pb.NetParameter(layer=[build_input_layer(image.size)])
    builder = NetBuilder(net, is_training=False)
    top = net.layer[0].top[0] = "face/square"
    for axis, length in ((2, image.height), (3, image.width)):
        if excess := image.size - length:
            start = excess // 2
            edges = ["face/before", "face/after"] if start else ["face/after"]
            settings = pb.SliceParameter(axis=axis, slice_point=[start, start + length] if start else [length])
            parts = [*edges[:-1], "face/middle", edges[-1]]
            net.layer.add(name="face/cut", type="Slice", bottom=[top], top=parts, slice_param=settings)
            net.layer.add(name="face/edges", type="Silence", bottom=edges)
            top = "face/middle"
    if image.channels == 1 or rgb:
        channels = ["face/blue", "face/green", "face/red"]
        net.layer.add(name="face/colours", type="Slice", bottom=[top], top=channels)
        if image.channels == 1:
            weights = pb.EltwiseParameter(coeff=GREY_WEIGHTS)
            top = builder.add_layer("face/grey", "Eltwise", channels, eltwise_param=weights)
        else:
            top = builder.add_layer("face/rgb", "Concat", channels[::-1])
    for layer in net.layer:
        layer.top[:] = [image.name if name == top else name for name in layer.top]
    return net.layer


@contextmanager
def write_temporary_net(net: pb.NetParameter, file_name: str) -> Iterator[Path]:
    """Yield the path of a prototxt of `net`, which is deleted afterwards. Errors about the net show `file_name`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, file_name)
        path.write_text(text_format.MessageToString(net), encoding="utf-8")
        yield path
