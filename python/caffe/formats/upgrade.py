"""Reading net and solver prototxts, and upgrading their deprecated formats."""

from collections.abc import Collection
from pathlib import Path

from caffe.errors import CaffeError, add_error_location
from caffe.formats.prototxt import read_prototxt
from caffe.formats.upgrade_v0 import upgrade_v0_layers
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath

# The V1 layer types whose new name is not their old one in CamelCase.
_IRREGULAR_TYPES = {name.upper(): name for name in ("AbsVal", "ArgMax", "BNLL", "Im2col", "LRN", "MVN", "ReLU", "TanH")}
_IRREGULAR_TYPES |= {"HDF5_DATA": "HDF5Data", "HDF5_OUTPUT": "HDF5Output", "SOFTMAX_LOSS": "SoftmaxWithLoss"}
_IRREGULAR_TYPES["CROP"] = "AutoCrop"  # the FCN fork computes the offsets; Crop would use 0
_PARAM_FIELDS = {"param": "name", "blob_share_mode": "share_mode", "blobs_lr": "lr_mult", "weight_decay": "decay_mult"}
_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")  # in the order of the old enum

TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


def read_net(
    path: StrPath, *, allow_unknown_fields: bool = False, layer_types: Collection[str] | None = None
) -> pb.NetParameter:
    """Return the NetParameter in the prototxt `path`, after `upgrade_net`.

    The keyword arguments are those of `read_prototxt`. Raises CaffeError if the file is invalid.
    """
    net = read_prototxt(path, pb.NetParameter(), allow_unknown_fields=allow_unknown_fields, layer_types=layer_types)
    with add_error_location(path):
        return upgrade_net(net)


def read_solver(path: StrPath) -> pb.SolverParameter:
    """Return the SolverParameter in the prototxt `path`, after `upgrade_solver`.

    As in BVLC's master branch, `snapshot_prefix` defaults to `path` without its extension. Raises CaffeError if the
    file is invalid.
    """
    solver = read_prototxt(path, pb.SolverParameter())
    if not solver.HasField("snapshot_prefix") and Path(path).is_file():  # the directory of a pipe is not writable
        solver.snapshot_prefix = str(Path(path).with_suffix(""))
    with add_error_location(path):
        return upgrade_solver(solver)


def upgrade_solver(solver: pb.SolverParameter) -> pb.SolverParameter:
    """Convert the deprecated `solver_type` of `solver` to `type` in place, and return `solver`."""
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise CaffeError(f'set `type` ("{solver.type}") or the deprecated `solver_type`, not both')
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
    return solver


def upgrade_net(net: pb.NetParameter) -> pb.NetParameter:
    """Upgrade the V0 and V1 `layers`, net-level inputs and BatchNorm multipliers of `net` in place; return `net`."""
    if net.layers and net.layer:
        raise CaffeError(f"the net mixes {len(net.layer)} `layer` with {len(net.layers)} V1 `layers`; use only `layer`")
    net.layer.extend(map(_upgrade_layer, upgrade_v0_layers(net.layers)))
    net.ClearField("layers")
    if net.input and (net.input_shape or net.input_dim):  # Caffe drops an input that has no shape
        net.layer.insert(0, _build_input_layer(net))
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)
    for layer in net.layer:
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for param in layer.param:
                param.lr_mult = param.decay_mult = 0
    return net


def _upgrade_layer(v1_layer: pb.V1LayerParameter) -> pb.LayerParameter:
    fields = {field.name: value for field, value in v1_layer.ListFields()}
    v1_type = pb.V1LayerParameter.LayerType.Name(fields.pop("type", 0))
    params = {name: fields.pop(v1_name, []) for v1_name, name in _PARAM_FIELDS.items()}
    layer = pb.LayerParameter(type=_IRREGULAR_TYPES.get(v1_type, v1_type.title().replace("_", "")), **fields)
    for index in range(max(map(len, params.values()))):
        layer.param.add(**{name: values[index] for name, values in params.items() if index < len(values)})
    for data_param in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for name in filter(data_param.HasField, TRANSFORM_FIELDS):
            setattr(layer.transform_param, name, getattr(data_param, name))
            data_param.ClearField(name)
    return layer


def _build_input_layer(net: pb.NetParameter) -> pb.LayerParameter:
    dims = net.input_dim
    shapes = list(net.input_shape) or [pb.BlobShape(dim=dims[i : i + 4]) for i in range(0, len(dims) - 3, 4)]
    if len(shapes) < len(net.input):
        raise CaffeError(
            f"the net has {len(net.input)} inputs and {len(shapes)} shapes; "
            "expected one `input_shape`, or four `input_dim`s, per `input`"
        )
    input_param = pb.InputParameter(shape=shapes[: len(net.input)])
    return pb.LayerParameter(name="input", type="Input", top=net.input, input_param=input_param)
